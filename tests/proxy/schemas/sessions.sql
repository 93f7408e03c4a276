-- 300 shoppers with up to three sessions each. Clicks name their shopper, and purchases reach theirs through a card.
CREATE SCHEMA funnel;
CREATE TABLE funnel.shoppers (id int PRIMARY KEY, plan text);
CREATE TABLE funnel.cards (id int PRIMARY KEY, shopper int NOT NULL REFERENCES funnel.shoppers);
CREATE TABLE funnel.clicks (
    shopper int NOT NULL REFERENCES funnel.shoppers, session text, step int, page text, basket int);
CREATE TABLE funnel.purchases (card int NOT NULL REFERENCES funnel.cards, session varchar(9), total int, basket int8);

INSERT INTO funnel.shoppers SELECT n, 'plan ' || n % 3 FROM generate_series(1, 300) n;
INSERT INTO funnel.cards SELECT n, 1 + n % 300 FROM generate_series(0, 599) n;
INSERT INTO funnel.clicks
SELECT 1 + n % 300, 's' || n, step, ('{home, item, cart, item}'::text[])[step], n
FROM generate_series(0, 799) n, generate_series(1, 1 + n % 7 % 4) step WHERE n % 11 > 0;
-- A session's purchases are made with both of its shopper's cards.
INSERT INTO funnel.purchases
SELECT n % 300 + 300 * (copy % 2), 's' || n, n % 5 + copy, n
FROM generate_series(0, 799) n, generate_series(1, n % 3) copy WHERE n % 7 > 1;

SELECT pgveil.protect('funnel.shoppers', person => 'id');
SELECT pgveil.belongs_to_person('funnel.clicks', 'session'), pgveil.belongs_to_person('funnel.purchases', 'session');
