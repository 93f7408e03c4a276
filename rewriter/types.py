"""PostgreSQL's types, as far as expressions on private rows need them, and its rules for mixing them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from pgveil.model.errors import Unsupported
from pgveil.model.policy import Column, Name
from pgveil.rewriter.quoting import identifier

INTEGERS = ("int2", "int4", "int8")
FLOATS = ("float4", "float8")
NUMBERS = (*INTEGERS, "numeric", *FLOATS)
STRINGS = ("text", "varchar", "bpchar")
MOMENTS = ("date", "timestamp", "timestamptz")
NETWORKS = ("inet", "cidr")
# What an array can hold. One of anything else is opaque.
ELEMENTS = (*NUMBERS, *STRINGS, *MOMENTS, "time", "interval", "bool", "uuid", "enum", "inet")
# One value of these can have any length.
UNBOUNDED = (*STRINGS, "citext", "jsonb", "json", "bytea", "array")

PREFERRED = frozenset({"float8", "text", "timestamptz", "interval", "bool", "inet"})
CATEGORIES = {
    **dict.fromkeys(NUMBERS, "number"),
    **dict.fromkeys((*STRINGS, "citext"), "string"),
    **dict.fromkeys((*MOMENTS, "time"), "moment"),
    **dict.fromkeys(NETWORKS, "network"),
    **{kind: kind for kind in ("bool", "interval", "uuid", "enum", "jsonb", "json", "bytea", "money")},
}

_IMPLICIT = {
    *((narrow, wide) for at, narrow in enumerate(NUMBERS) for wide in NUMBERS[at:]),
    *((narrow, wide) for at, narrow in enumerate(MOMENTS) for wide in MOMENTS[at:]),
    *((one, other) for one in STRINGS for other in STRINGS),
    ("time", "interval"),
    ("citext", "text"),
    ("citext", "varchar"),
    ("cidr", "inet"),
}

# The OIDs of each built-in type and of its array, which PostgreSQL never changes.
_OIDS = {
    **{"bool": (16, 1000), "int2": (21, 1005), "int4": (23, 1007), "int8": (20, 1016)},
    **{"numeric": (1700, 1231), "float4": (700, 1021), "float8": (701, 1022), "uuid": (2950, 2951)},
    **{"text": (25, 1009), "varchar": (1043, 1015), "bpchar": (1042, 1014), "interval": (1186, 1187)},
    **{"date": (1082, 1182), "time": (1083, 1183), "timestamp": (1114, 1115), "timestamptz": (1184, 1185)},
    **{"jsonb": (3802, 3807), "json": (114, 199), "bytea": (17, 1001), "money": (790, 791)},
    **{"inet": (869, 1041), "cidr": (650, 651)},
}
_FIRST_USER_OID = 16384
_HEADER = 4  # PostgreSQL adds this to the modifier of variable-length types.


@dataclass(frozen=True, slots=True)
class Type:
    name: str
    modifiers: tuple[int, ...] = ()
    collation: Name | None = None
    enum_schema: str | None = None  # Also of citext, the only other type that is not built in.
    is_array: bool = False
    opaque: bool = False  # Its values can be shown but not computed with: that might run anyone's code.
    real_name: str = field(default="", compare=False)  # Of one that only shows as text.

    @property
    def kind(self) -> str:
        """Which rules apply to its values."""
        if self.opaque or self.is_array:
            return "opaque" if self.opaque else "array"
        return "enum" if self.enum_schema and self.name != "citext" else self.name

    @property
    def label(self) -> str:
        """What a message calls it."""
        name = f"{self.name[1:]}[]" if self.opaque and self.name.startswith("_") else self.name
        return self.real_name or (f"{name}[]" if self.is_array else name)

    @property
    def signature(self) -> str:
        """What signatures are matched on."""
        return f"{self.element.kind}[]" if self.is_array else self.kind

    @property
    def sql(self) -> str:
        modifiers = f"({', '.join(map(str, self.modifiers))})" if self.modifiers else ""
        name = identifier(self.enum_schema, self.name) if self.enum_schema else self.name
        # Unquoted, `char` and `bit` mean other types.
        return (identifier(name) if self.opaque else name) + modifiers + "[]" * self.is_array

    @property
    def collate(self) -> str:
        return f" COLLATE {identifier(*self.collation)}" if self.collation else ""

    @property
    def bare(self) -> "Type":
        return replace(self, modifiers=(), collation=None) if self.modifiers or self.collation else self

    @property
    def array(self) -> "Type":
        return replace(self.bare, is_array=True)

    @property
    def element(self) -> "Type":
        return replace(self, is_array=False)


UNKNOWN, BOOL, TEXT, INT4, INT8, NUMERIC, FLOAT8 = map(
    Type, ("unknown", "bool", "text", "int4", "int8", "numeric", "float8")
)


def column_type(column: Column) -> Type:
    """A column's type on the stage, where a type from an extension other than citext shows as text."""
    (schema, name), collation = column.type, column.collation
    element = name.removeprefix("_")
    real_name = name if name == element else f"{element}[]"
    # A collation of the steward's own may be non-deterministic, or missing on the stage.
    if collation and (collation.schema != "pg_catalog" or not column.deterministic):
        return replace(TEXT, opaque=True, real_name=f"{real_name} COLLATE {collation.name}")
    if (column.labels is not None) != (name == "citext"):
        return Type(name, collation=collation, enum_schema=schema)
    if schema != "pg_catalog" or not column.deterministic:
        return replace(TEXT, opaque=True, real_name=real_name)
    if name != element and element in ELEMENTS:
        return Type(element, _modifiers(name, column.typmod), collation, is_array=True)
    return Type(name, _modifiers(name, column.typmod), collation, opaque=name not in CATEGORIES)


def is_known(kind: Type) -> bool:
    """Whether expressions on private rows can compute with it."""
    return kind.element.kind in (ELEMENTS if kind.is_array else CATEGORIES)


def _modifiers(name: str, typmod: int) -> tuple[int, ...]:
    match name.removeprefix("_") if typmod >= 0 else None:
        case "numeric":
            precision, scale = divmod(typmod - _HEADER, 1 << 16)
            return precision, scale - 2048 if scale >= 1024 else scale
        case "varchar" | "bpchar":
            return (typmod - _HEADER,)
        case "bit" | "varbit" | "time" | "timetz" | "timestamp" | "timestamptz":
            return (typmod,)
    return ()


def parameter_type(oid: int, typmod: int = -1) -> Type:
    for name, oids in _OIDS.items():
        if oid in oids:
            return Type(name, _modifiers(name, typmod)) if oid == oids[0] else Type(name).array
    # The stage's only own types are enums, and PostgreSQL has checked that the parameter fits its place.
    return UNKNOWN if oid >= _FIRST_USER_OID else Type(f"with OID {oid}", opaque=True)


def coerces(source: str, target: str) -> bool:
    """Whether PostgreSQL converts one kind of type to another unasked."""
    if source.endswith("[]") and target.endswith("[]"):
        source, target = source[:-2], target[:-2]
    return source in (target, "unknown") or (source, target) in _IMPLICIT


def common_type(types: Sequence[Type]) -> Type | None:
    """The type of a CASE, COALESCE or IN list (see "Type Conversion" in PostgreSQL's manual)."""
    known = [each for each in types if each != UNKNOWN] or [TEXT]
    chosen = known[0]
    if chosen.is_array and all(each.is_array for each in known):
        element = common_type([each.element for each in known])
        return element.array if element and element.kind in ELEMENTS else None
    for each in known:
        if each.kind not in CATEGORIES or CATEGORIES[each.kind] != CATEGORIES[chosen.kind]:
            return None
        if chosen.kind not in PREFERRED and not coerces(each.kind, chosen.kind):
            chosen = each
    if not all(coerces(each.kind, chosen.kind) for each in known):
        return None
    return replace(chosen, collation=None) if len(set(types)) == 1 else chosen.bare


def common_collation(types: Iterable[Type]) -> Name | None:
    """PostgreSQL reports a clash only when a row reaches it, which would tell that a row did."""
    collations = {each.collation for each in types if each.collation}
    if len(collations) > 1:
        raise Unsupported(
            "one expression mixes columns of different collations", hint="Use these columns separately."
        )
    return collations.pop() if collations else None


def collated(result: Type, arguments: Iterable[Type]) -> Type:
    """A string takes its collation from what it is made of."""
    is_string = result.element.kind in (*STRINGS, "citext")
    return replace(result, collation=common_collation(arguments)) if is_string else result
