-- SCRAM-SHA-256 verifiers (RFC 5802, RFC 7677) in PostgreSQL's format, without pgcrypto.

CREATE OR REPLACE FUNCTION pgveil._has(string text, class text) RETURNS boolean STABLE LANGUAGE sql
RETURN EXISTS (SELECT FROM pgveil._stringprep s, string_to_table(string, NULL) AS letter
               WHERE s.class = _has.class AND s.code_points @> ascii(letter));

-- SASLprep (RFC 4013) as libpq does it: the checks come before normalization, and a password that fails
-- them is used as it is.
CREATE OR REPLACE FUNCTION pgveil._saslprep(password text) RETURNS text STABLE LANGUAGE plpgsql AS $$
DECLARE
    mapped text;
BEGIN
    IF password ~ '^[[:ascii:]]*$' THEN
        RETURN password;
    ELSIF getdatabaseencoding() <> 'UTF8' THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a password that is not ASCII needs a UTF8 database',
            HINT = 'Pass a ready-made SCRAM-SHA-256 verifier as the password.';
    END IF;
    SELECT string_agg(CASE WHEN pgveil._has(letter, 'space') THEN ' '
                           WHEN pgveil._has(letter, 'ignored') THEN ''
                           ELSE letter END, '' ORDER BY place)
    INTO mapped FROM string_to_table(password, NULL) WITH ORDINALITY AS letters (letter, place);

    IF mapped = '' OR pgveil._has(mapped, 'prohibited') OR pgveil._has(mapped, 'right_to_left') AND (
        pgveil._has(mapped, 'left_to_right')
        OR NOT pgveil._has(left(mapped, 1), 'right_to_left')
        OR NOT pgveil._has(right(mapped, 1), 'right_to_left')
    ) THEN
        RETURN password;
    END IF;
    RETURN normalize(mapped, NFKC);
END $$;

-- bytea has no XOR, and bit strings do.
CREATE OR REPLACE FUNCTION pgveil._bits(bytes bytea) RETURNS varbit STABLE LANGUAGE sql
RETURN ('x' || encode(bytes, 'hex'))::varbit;

CREATE OR REPLACE FUNCTION pgveil._bytes(bits varbit) RETURNS bytea IMMUTABLE LANGUAGE sql
RETURN substr(varbit_send(bits), 5);

-- HMAC's key, fitted to one block and XORed with a repeated byte.
CREATE OR REPLACE FUNCTION pgveil._pad(key bytea, byte text) RETURNS bytea STABLE LANGUAGE sql
RETURN pgveil._bytes(pgveil._bits(CASE WHEN length(key) > 64 THEN sha256(key) ELSE key END)::bit(512)
                     # pgveil._bits(decode(repeat(byte, 64), 'hex')));

CREATE OR REPLACE FUNCTION pgveil._hmac(key bytea, message bytea) RETURNS bytea STABLE LANGUAGE sql
RETURN sha256(pgveil._pad(key, '5c') || sha256(pgveil._pad(key, '36') || message));

CREATE OR REPLACE FUNCTION pgveil._pbkdf2(key bytea, salt bytea, iterations int) RETURNS bytea
STABLE LANGUAGE plpgsql AS $$
DECLARE
    outer_pad bytea := pgveil._pad(key, '5c');
    inner_pad bytea := pgveil._pad(key, '36');
    block bytea := salt || int4send(1);
    total bit(256) := 0::bit(256);
BEGIN
    FOR iteration IN 1..iterations LOOP
        block := sha256(outer_pad || sha256(inner_pad || block));
        total := total # pgveil._bits(block);
    END LOOP;
    RETURN pgveil._bytes(total);
END $$;

CREATE OR REPLACE FUNCTION pgveil._verifier(password text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    iterations CONSTANT int := 4096;
    salt bytea := uuid_send(gen_random_uuid());
    salted bytea;
BEGIN
    IF coalesce(password, '') = '' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the password must not be empty',
            HINT = 'Pass a password, or a ready-made SCRAM-SHA-256 verifier.';
    ELSIF password ~ ('^SCRAM-SHA-256[$][1-9][0-9]{0,8}:([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?'
                      '[$][A-Za-z0-9+/]{43}=:[A-Za-z0-9+/]{43}=$') THEN
        RETURN password;
    ELSIF starts_with(password, 'SCRAM-SHA-256$') THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the password starts like a SCRAM-SHA-256 verifier but is not one',
            HINT = 'The form is SCRAM-SHA-256$iterations:salt$stored key:server key, in base64.';
    END IF;
    salted := pgveil._pbkdf2(convert_to(pgveil._saslprep(password), 'UTF8'), salt, iterations);
    RETURN format('SCRAM-SHA-256$%s:%s$%s:%s', iterations, encode(salt, 'base64'),
                  encode(sha256(pgveil._hmac(salted, 'Client Key')), 'base64'),
                  encode(pgveil._hmac(salted, 'Server Key'), 'base64'));
END $$;
