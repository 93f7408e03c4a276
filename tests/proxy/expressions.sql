-- Each line is an expression over `events`. Grouping by it gives the same groups as in PostgreSQL.

-- roots and logarithms
sqrt(abs(whole))
sqrt(ratio)
cbrt(whole) * pi()
exp(double)
exp(ratio)
exp(-1000 * ratio) < 0.5
ln(share + 1)
log(small + 1)
floor(log(share * 40 + 10))
log10(single + 1)
log(2, share + 1)

-- powers and buckets
whole ^ 2
power(ratio, 3)
power(10, floor(ratio))
pow(double, 0.5)
div(share, 4)
width_bucket(share, 0, 20, 4)
width_bucket(whole, 5, -3, 3)
width_bucket(small, ARRAY[1, 2.5, 4])
width_bucket(double, '{0.2, 1}')

-- intervals
CAST(date_trunc('day', CAST(day AS date)) + (-extract(dow FROM day) * interval '1 day') AS date)
timestamp '1970-01-01' + big / 4 * interval '1 second'
extract(epoch FROM span / 7 + span * 1.5 - interval '1 hour')
(-span)::text
justify_hours(span)::text
date_trunc('day', span) = '0'
day + make_interval(days => whole)
day + make_interval(1, small, secs => 1.5)
day > date '2024-01-01' + make_interval(weeks => 1) + make_interval()

-- dates and times
day + time '12:30'
moment::time + span
extract(hour FROM moment::time - time '01:00')
moment + time '01:00'
date_bin('6 hours', instant, '2001-01-01')
date_bin('90 minutes', moment, timestamp '2030-01-01 00:10')
date_trunc('day', instant, 'Asia/Tokyo')
instant AT TIME ZONE interval '-09:30'
isfinite(day)
to_timestamp(big)
make_date(2024, small + 1, 29)
moment > make_timestamp(2024, 3, 10, 1, 2, 3.5) AND moment::time < make_time(12, 0, 0)
instant < statement_timestamp() AND localtime IS NOT NULL

-- formats
to_char(share * 1000, 'FM$99,990.00')
to_char(whole, '00MI')
to_char(span, 'HH24:MI "h"')
day > to_date('02/01/2024', 'DD/MM/YYYY')

-- searching text
position('e' IN word) + strpos(word, 'w')
starts_with(word, 'a')
split_part(word, ',', -1)
replace(word, 'e', '{0}')
translate(word, 'żóe', 'zo')
trim(BOTH 'aw' FROM word) || rtrim(digits, ' 2')
initcap(reverse(word))
lpad(small::text, 3, '0') || rpad(posix, 2)
md5(word)
octet_length(padded) + ascii(word)

-- joining text
concat(word, flag, padded, NULL, 'x', 1.50, mood, date '2024-01-01')
concat_ws('-', day, padded, NULL, token)
concat(small, double)
concat_ws(padded, word, 1)
concat(flag)
'n' || small || flag || padded
day || word
word || extra

-- casts
day::text
moment::varchar(13) || instant::text || moment::time::text
double::text || single::text
word::char(2)
small::char
flag::text::bool
token::text::uuid
moment::text::date
instant::text::timestamptz

-- patterns
word ~ '^[a-z]{3}$'
word ~* '^(B|Ż)'
padded !~ 'c $'
posix ~ '(?i)y'
word SIMILAR TO '(a|B)%'
word NOT SIMILAR TO 'a#_%' ESCAPE '#'
word LIKE ANY (ARRAY['a%', '%e'])
word NOT ILIKE ALL (ARRAY['A%', NULL])

-- jsonb
extra ->> 'n'
(extra -> 'n')::int + (extra #> '{n}')::float8 + (extra ->> 'n')::numeric
extra #>> ARRAY['n']
extra -> 'n' ->> 0
extra ? 'n' AND extra ?| ARRAY['a', 'n'] AND NOT extra ?& '{a,n}'
extra @> '{"n": 1}'
extra -> 'n' IN ('1', '"a"')
jsonb_typeof(COALESCE(extra -> 'm', '[]'))
extra::text

-- rows
(small, flag) = (1, true)
(small, whole) <> (whole, 1)
(small, word) IN ((1, 'ant'), (2, NULL), (3.0, 'Bee'))
(small, flag) NOT IN ((1, true), (2, false))
(small, whole, flag) <= (2, 1, false)
(day, small) > ('2024-01-01', 2)
