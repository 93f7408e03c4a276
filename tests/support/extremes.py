"""The values on which expressions are most likely to fail, by kind of type."""

_WHOLE = ["0", "1", "-1", "7", "-32768", "32767"]
_INT4 = [*_WHOLE, "-2147483648", "2147483647"]
_REAL = ["0", "-0", "1", "-2.5", "0.5", "32767.5", "-2147483648.5", "1e19", "NaN", "Infinity", "-Infinity"]
_TEXT = ["", "a", "Żó ", "%", "\\", " 12 ", "-1.5e3", "99999999999999999999", "1e", "+", "1 2", "1.", "."]
_TEXT += ["oF", " Tru\n", "o", "2024-02-29", "1900-02-29", "0000-01-01", "2023-04-31", "2024-01-01 25:00"]
_TEXT += ["0001-01-01t23:59:59.9999999+15:59", "{0123456789ABCDEF-0123-456789abcdef}", "0" * 32 + " "]
_TEXT += [
    "NaN",
    "-inf",
    "1e300",
    "1e400",
    "1e-400",
    "-0",
    "1e39",
    "0" * 300 + "7",
    "1_000",
    "1__0",
]
_TEXT += ["20240309", "Mar 9, 2024 1:05 PM EST", "-infinity"]
_JSONB = ["null", "true", '"a"', "2.5", "-32768.5", "1e400", "1e-400", "[]", '[1, "a", null, {"a": [2]}]']
_DAYS = ["2024-02-29", "2024-03-10", "0001-01-01", "0001-12-31 BC", "9999-12-31", "infinity", "-infinity"]
_TEXT += ["10.1.2.3/8", "10.1.2.256", "10.1.2.3/33", "::", "1::2::3", "1:2:3:4:5:6:7::", "::FFFF:1.2.3.4/128"]
_TEXT += ["1:2:3:4::5:6:7:8", "1:2:3:4:5:6:7", "2001:db8::1/129", "::2:3:4:5:6:7:8", "1:2:3:4:5:6:1.2.3.4"]
_NETWORKS = ["0.0.0.0/0", "10.0.0.0/8", "255.255.255.255", "::/0", "2001:db8::/32", "::1"]
_ESCAPED = [r'{"a": "\u0000"}', r'["\ud800", "\udc00"]', r'{"a": "\\u0000 \u00e9\uD83D\ude00"}', r'"\ud83dx"']
_ESCAPED += ['{"a": "3e12345", "b": [1e999]}', r'["\"", 1e999999]']

# Here a guarded expression is exactly PostgreSQL's, or NULL where PostgreSQL fails.
ORDINARY = {
    "bool": ["true", "false"],
    "int2": _WHOLE,
    "int4": _INT4,
    "int8": [*_INT4, "-9223372036854775808", "9223372036854775807"],
    "numeric": [*_REAL, "1e-400", "1e400", "1.000", "9223372036854775807.5"],
    "float4": [*_REAL, "3e38", "1e-38"],
    "float8": [*_REAL, "1e300", "1e-300", "-1e200", "9223372036854775808"],
    "text": _TEXT,
    "varchar": _TEXT,
    "bpchar": _TEXT,
    "date": _DAYS,
    "timestamp": [*_DAYS, "2024-03-10 02:30:00.5"],
    "timestamptz": [*_DAYS, "2024-03-10 02:30:00.5"],
    "time": ["00:00", "24:00", "12:30:01.5"],
    "interval": ["0", "1 day", "-1 mon 3 days 04:05", "1000 years", "-36 hours", "10000 years"],
    "uuid": ["00000000-0000-0000-0000-000000000000", "ffffffff-ffff-ffff-ffff-ffffffffffff"],
    "enum": ["sad", "glad"],
    "jsonb": [*_JSONB, "{}", '{"a": {"a": 1.0}, "": null}'],
    "json": [*_JSONB, "{ }", '{"a": {"a": 1.0, "a": 2}, "": null}', *_ESCAPED],
    "bytea": ["", "\\x00", "\\x00ff5c27", "abc"],
    "money": ["0", "0.01", "-12.5", "1234567.89"],
    "inet": [*_NETWORKS, "10.1.2.3/8", "::ffff:1.2.3.4/100"],
    "cidr": _NETWORKS,
    "citext": _TEXT,
}

# Here it may also be NULL where PostgreSQL would just have managed.
_LAST_MOMENTS = ["4714-11-24 00:00Z BC", "4713-01-01 BC", "294276-12-31 23:59:59.999999Z", "279999-06-01"]
_LAST_MOMENTS += ["4000-01-01 BC", "3990-01-01 BC"]
BEYOND = {
    "numeric": [
        "9" * 131072 + ".9",
        "-9e131071",
        "1e-16383",
        "1.7976931348623159e308",
        "2e-324",
        "1e999",
        "709.78",
        "1e308",
        "1e-307",
    ],
    "int4": ["2", "12", "29", "31", "-4713", "5874896"],
    "float4": ["3.4028235e38", "1e-45"],
    "float8": [
        "1.7976931348623157e308",
        "-1.7976931348623157e308",
        "5e-324",
        "1.34e154",
        "3.4028236e38",
        "709.78",
        "709.79",
        "-708",
        "-745.2",
        "2.09e9",
        "-2.1e11",
        "9.2e12",
    ],
    "text": ["+nan", "0x1F", "1e4000", "9" * 1000, "1" + " " * 1000, "1e-45", "2e-324", "1/2/2024", "today"],
    "jsonb": ["9e131071", "[" * 2000 + "]" * 2000, '{"a": [' + "9e131071, " * 9000 + "0]}"],
    "json": ["[" * 5000 + "]" * 5000, "1e1000", "1" * 140000],
    "money": ["92233720368547758.07", "-92233720368547758.08", "91999999999999999.99"],
    "date": ["4714-11-24 BC", "5874897-12-31", "294276-12-31", "294277-01-01", "293990-01-01"],
    "timestamp": _LAST_MOMENTS,
    "timestamptz": _LAST_MOMENTS,
    "interval": [
        "178956970 years 7 mons 2147483647 days 2562047788:00:54",
        "-178956970 years -8 mons",
        "-2147483648 days",
        "-2562047788:00:54",
        "12000000 mons -360000000 days",
        "289000 years",
        "-2500000000 hours",
        "-6000 years 2190000 days",
    ],
}
BEYOND |= dict.fromkeys(("varchar", "bpchar", "citext"), BEYOND["text"])

# As SQL, with {0} and {1} for two elements. The last is past the limits.
ARRAYS = [
    *("'{{}}'", "ARRAY[{0}]", "ARRAY[{1}, NULL, {0}]", "ARRAY[[{0}, {1}], [{1}, NULL]]"),
    *("array_fill({1}, '{{2}}', '{{2147483644}}')", "array_fill({0}, '{{2}}', '{{-2147483648}}')"),
    "array_fill({1}, '{{10001}}')",
]

# As SQL. Each is past a limit on length that some guard has, or just within it.
LONG_TEXT = ["repeat('a', 1000)", "repeat('9', 200000)", "repeat('żż', 262144)", "repeat('a ', 2000000)"]

# As SQL. The values of each type are equal, but can be told apart.
SPELLINGS = {
    "numeric": ["1.0", "1.00", "1.0000000000000000000000"],
    "float8": ["'0'::float8", "'-0'::float8"],
    "interval": [
        "interval '1 mon'",
        "interval '30 days'",
        "interval '720 hours'",
        "interval '29 days 24:00'",
    ],
    "bpchar": ["'a'::bpchar", "'a '::bpchar", "'a   '::bpchar"],
    "jsonb": ["""'{"a": 1.0}'::jsonb""", """'{"a": 1.00}'::jsonb""", """'{"a": 1}'::jsonb"""],
    "citext": ["'ash'::citext", "'Ash'::citext", "'ASH'::citext"],
}

# As SQL. PostgreSQL computes these, but some versions or zones cannot read back what it prints for them.
HARD_TO_READ_BACK = {
    "interval": ["interval '-9223372036854775807 us' - interval '1 us'"],
    "timestamptz": ["to_timestamp(0)", "to_timestamp(-210866803200)"],
}

# Offsets of seconds, a skipped day, half an hour of daylight saving, and the furthest from UTC.
ODD_ZONES = ["Africa/Monrovia", "Pacific/Apia", "Australia/Lord_Howe", "UTC+15:59", "UTC-15:59"]
# A session can be in these, but no timestamptz that it prints can be read.
IMPOSSIBLE_ZONES = ["UTC+15:59:60", "UTC-15:59:60", "UTC+100"]
