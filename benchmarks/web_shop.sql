-- A web shop's 20,000 customers over 2023 and 2024. The seed fixes the data for one major version of PostgreSQL.
SET timezone = 'UTC';
SET max_parallel_workers_per_gather = 0;
SELECT setseed(0.31);

CREATE FUNCTION pg_temp.normal() RETURNS float8 LANGUAGE sql
RETURN sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random());

CREATE TYPE tier AS ENUM ('free', 'plus', 'pro', 'business');
CREATE TYPE order_status AS ENUM ('delivered', 'shipped', 'returned', 'cancelled');

CREATE TABLE countries (code text PRIMARY KEY, name text NOT NULL, region text NOT NULL, weight int NOT NULL);
INSERT INTO countries VALUES
    ('US', 'United States', 'Americas', 340), ('DE', 'Germany', 'Europe', 170), ('GB', 'United Kingdom', 'Europe', 140),
    ('FR', 'France', 'Europe', 100), ('CA', 'Canada', 'Americas', 70), ('JP', 'Japan', 'Asia-Pacific', 60),
    ('AU', 'Australia', 'Asia-Pacific', 45), ('NL', 'Netherlands', 'Europe', 35), ('BR', 'Brazil', 'Americas', 25),
    ('SG', 'Singapore', 'Asia-Pacific', 10), ('NZ', 'New Zealand', 'Asia-Pacific', 4), ('IS', 'Iceland', 'Europe', 1);

CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, category text NOT NULL, price numeric(8, 2) NOT NULL);
INSERT INTO products
SELECT id, 'product ' || id, (ARRAY['home', 'garden', 'toys', 'books', 'sport', 'electronics'])[1 + id % 6],
       exp(3 + 0.8 * pg_temp.normal()) * CASE WHEN id % 6 = 5 THEN 5 ELSE 1 END
FROM generate_series(1, 120) id;

CREATE TABLE customers (
    id int PRIMARY KEY, country text NOT NULL REFERENCES countries, tier tier NOT NULL, source text NOT NULL,
    newsletter boolean NOT NULL, age int, signed_up_at timestamptz NOT NULL, churned_at timestamptz,
    credit numeric(10, 2) NOT NULL);
INSERT INTO customers
SELECT id, (SELECT array_agg(code ORDER BY code) FROM countries, generate_series(1, weight))[1 + floor(random() * 1000)],
       (enum_range(NULL::tier))[1 + width_bucket(random(), ARRAY[0.62, 0.87, 0.98]::float8[])],
       (ARRAY['search', 'social', 'direct', 'referral', 'podcast'])[1 + width_bucket(random(), ARRAY[0.4, 0.65, 0.85, 0.97]::float8[])],
       random() < 0.37,
       CASE WHEN random() < 0.8 THEN least(90, 18 + exp(2.9 + 0.55 * pg_temp.normal())) END,
       signed_up_at,
       CASE WHEN random() < 0.45 AND leaves_at < '2025-01-01' THEN leaves_at END,
       CASE WHEN random() < 0.07 THEN exp(3 + pg_temp.normal()) ELSE 0 END
FROM (SELECT *, signed_up_at - ln(1 - random()) * interval '150 days' AS leaves_at
      FROM (SELECT id, timestamptz '2023-01-01' + random() ^ 0.85 * interval '731 days' AS signed_up_at
            FROM generate_series(1, 20000) id) arrivals) stays;

-- Most buy a few times. One in 2,500 is a bot, with hundreds of orders. Weekends and the year's end are busier.
CREATE TEMPORARY TABLE attempts AS
SELECT id AS customer_id, tier,
       signed_up_at + random() ^ 1.4 * (coalesce(churned_at, '2025-01-01') - signed_up_at) AS placed_at,
       1 + floor(120 * random() ^ 2.2)::int AS product_id, random() AS luck
FROM (SELECT *, CASE WHEN id % 2500 = 0 THEN 800 + random() * 2000
                     ELSE exp(1.7 + 0.9 * pg_temp.normal()) * CASE WHEN tier = 'free' THEN 1 ELSE 1.8 END - 1 END AS tries
      FROM customers) keen, generate_series(1, tries::int);

CREATE TABLE orders (
    id int PRIMARY KEY, customer_id int NOT NULL REFERENCES customers, product_id int NOT NULL REFERENCES products,
    placed_at timestamptz NOT NULL, status order_status NOT NULL, device text NOT NULL, is_gift boolean NOT NULL,
    quantity int NOT NULL, amount numeric(12, 2) NOT NULL, discount numeric(10, 2) NOT NULL,
    delivered_at timestamptz, rating int);
INSERT INTO orders
SELECT row_number() OVER (ORDER BY placed_at), customer_id, product_id, placed_at, status,
       (ARRAY['mobile', 'desktop', 'tablet'])[1 + width_bucket(random(), ARRAY[0.58, 0.93]::float8[])],
       random() < CASE WHEN extract(month FROM placed_at) = 12 THEN 0.3 ELSE 0.06 END,
       quantity, quantity * price, CASE WHEN random() < 0.12 THEN quantity * price * 0.15 ELSE 0 END,
       CASE WHEN status IN ('delivered', 'returned') THEN placed_at + exp(1 + 0.5 * pg_temp.normal()) * interval '1 day' END,
       CASE WHEN random() < 0.3 THEN 1 + width_bucket(random(), ARRAY[0.07, 0.12, 0.24, 0.52]::float8[]) END
FROM (SELECT attempts.*, price,
             (enum_range(NULL::order_status))[1 + width_bucket(random(), ARRAY[0.85, 0.89, 0.96]::float8[])] AS status,
             least(500, floor((1 - random()) ^ CASE WHEN tier = 'business' THEN -0.8 ELSE -0.45 END)) AS quantity
      FROM attempts JOIN products ON products.id = product_id
      WHERE luck < CASE WHEN extract(month FROM placed_at) >= 11 THEN 0.8 ELSE 0.5 END
                 * CASE WHEN extract(isodow FROM placed_at) >= 6 THEN 1.25 ELSE 1 END) placed;

-- A refund is a negative payment.
CREATE TABLE payments (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, order_id int NOT NULL REFERENCES orders,
    paid_at timestamptz NOT NULL, method text NOT NULL, amount numeric(12, 2) NOT NULL);
INSERT INTO payments (order_id, paid_at, method, amount)
SELECT id, placed_at + delay, (ARRAY['card', 'card', 'card', 'wallet', 'wallet', 'invoice'])[1 + customer_id % 6],
       sign * (amount - discount)
FROM orders JOIN (VALUES (1, interval '0'), (-1, interval '12 days')) kinds (sign, delay)
    ON status <> 'cancelled' AND (sign = 1 OR status = 'returned');

CREATE INDEX ON orders (customer_id);
CREATE INDEX ON payments (order_id);
ANALYZE;

SELECT pgveil.expose('countries'), pgveil.expose('products');
SELECT pgveil.protect('customers', person => 'id');
