-- What an analyst asks of web_shop.sql. Each title ends in how many of the first columns are keys.

-- Customers: 0
SELECT count(*) FROM customers;

-- Active customers: 0
SELECT count(*) FROM customers WHERE churned_at IS NULL;

-- Orders, revenue and order value: 0
SELECT count(*), sum(amount), avg(amount) FROM orders;

-- Revenue after discounts: 0
SELECT sum(amount - discount) FROM orders WHERE status <> 'cancelled' AND placed_at >= '2024-01-01' AND placed_at < '2025-01-01';

-- Net payments: 0
SELECT sum(amount) FROM payments;

-- Refunds: 0
SELECT count(*), sum(amount) FROM payments WHERE amount < 0;

-- Discounts: 0
SELECT sum(discount), avg(discount) FROM orders;

-- Store credit: 0
SELECT sum(credit), count(*) FILTER (WHERE credit > 0) FROM customers;

-- Age: 0
SELECT avg(age), count(age) FROM customers;

-- Rating: 0
SELECT avg(rating), count(rating) FROM orders;

-- Revenue for each buyer: 0
SELECT sum(amount) / count(DISTINCT customer_id) FROM orders;

-- Time to deliver: 0
SELECT avg(delivered_at - placed_at) FROM orders;

-- Black Friday's weekend: 0
SELECT count(*), sum(amount) FROM orders
WHERE placed_at >= '2024-11-29' AND placed_at < '2024-12-03';

-- Business customers in Germany: 0
SELECT count(*), avg(amount) FROM orders o JOIN customers c ON c.id = o.customer_id
WHERE tier = 'business' AND country = 'DE';

-- Customers by tier: 1
SELECT tier, count(*) FROM customers GROUP BY 1;

-- Customers by country: 1
SELECT country, count(*) FROM customers GROUP BY 1 ORDER BY 2 DESC;

-- Customers by source and newsletter: 2
SELECT source, newsletter, count(*) FROM customers GROUP BY 1, 2;

-- Customers by decade of age: 1
SELECT age / 10 * 10, count(*) FROM customers GROUP BY 1 ORDER BY 1;

-- Credit by tier: 1
SELECT tier, avg(credit) FROM customers GROUP BY 1;

-- Orders by status: 1
SELECT status, count(*), sum(amount) FROM orders GROUP BY 1;

-- Order value by device: 1
SELECT device, avg(amount) FROM orders GROUP BY 1;

-- Revenue by category: 1
SELECT category, sum(amount), sum(quantity) FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1;

-- Revenue by region: 1
SELECT region, sum(amount) FROM orders o JOIN customers c ON c.id = o.customer_id
JOIN countries n ON n.code = c.country GROUP BY 1;

-- Revenue by country: 1
SELECT country, sum(amount) FROM orders o JOIN customers c ON c.id = o.customer_id GROUP BY 1;

-- Order value by tier: 1
SELECT tier, avg(amount) FROM orders o JOIN customers c ON c.id = o.customer_id GROUP BY 1;

-- Ratings: 1
SELECT rating, count(*) FROM orders WHERE rating IS NOT NULL GROUP BY 1;

-- Rating by category: 1
SELECT category, avg(rating) FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1;

-- Payments by method: 1
SELECT method, sum(amount), sum(amount) FILTER (WHERE amount < 0) FROM payments GROUP BY 1;

-- Orders by size: 1
SELECT CASE WHEN amount < 20 THEN 'small' WHEN amount < 100 THEN 'medium'
            WHEN amount < 1000 THEN 'large' ELSE 'huge' END, count(*)
FROM orders GROUP BY 1;

-- Histogram of amounts: 1
SELECT width_bucket(amount, 0, 200, 10), count(*) FROM orders GROUP BY 1;

-- Daily orders in December: 1
SELECT placed_at::date, count(*) FROM orders
WHERE placed_at >= '2024-12-01' AND placed_at < '2025-01-01' GROUP BY 1;

-- Daily buyers in a quarter: 1
SELECT date_trunc('day', placed_at), count(DISTINCT customer_id) FROM orders
WHERE placed_at >= '2024-10-01' GROUP BY 1;

-- Daily revenue in November: 1
SELECT placed_at::date, sum(amount) FROM orders
WHERE placed_at::date BETWEEN '2024-11-01' AND '2024-11-30' GROUP BY 1;

-- Weekly orders: 1
SELECT date_trunc('week', placed_at), count(*) FROM orders GROUP BY 1 ORDER BY 1;

-- Weekly revenue: 1
SELECT date_trunc('week', placed_at), sum(amount) FROM orders
WHERE placed_at >= '2024-01-01' AND placed_at < '2025-01-01' GROUP BY 1;

-- Weekly sign-ups: 1
SELECT date_trunc('week', signed_up_at), count(*) FROM customers GROUP BY 1;

-- Monthly sign-ups: 1
SELECT to_char(signed_up_at, 'YYYY-MM'), count(*) FROM customers GROUP BY 1;

-- Monthly churn: 1
SELECT date_trunc('month', churned_at), count(*) FROM customers WHERE churned_at IS NOT NULL GROUP BY 1;

-- Monthly orders and revenue: 1
SELECT date_trunc('month', placed_at), count(*), sum(amount) FROM orders GROUP BY 1;

-- Monthly order value: 1
SELECT date_trunc('month', placed_at), avg(amount) FROM orders GROUP BY 1;

-- Monthly buyers: 1
SELECT date_trunc('month', placed_at), count(DISTINCT customer_id) FROM orders GROUP BY 1;

-- Monthly net payments: 1
SELECT date_trunc('month', paid_at), sum(amount) FROM payments GROUP BY 1;

-- Quarterly refunds: 1
SELECT date_trunc('quarter', paid_at), -sum(amount) FROM payments WHERE amount < 0 GROUP BY 1;

-- Monthly orders by device: 2
SELECT date_trunc('month', placed_at), device, count(*) FROM orders
WHERE placed_at >= '2024-01-01' AND placed_at < '2025-01-01' GROUP BY 1, 2;

-- Quarterly revenue by tier: 2
SELECT date_trunc('quarter', placed_at), tier, sum(amount)
FROM orders o JOIN customers c ON c.id = o.customer_id GROUP BY 1, 2;

-- Yearly discounts: 1
SELECT extract(year FROM placed_at), sum(discount) FROM orders GROUP BY 1;

-- Orders by weekday: 1
SELECT extract(isodow FROM placed_at), count(*) FROM orders GROUP BY 1;

-- Orders by hour in New York: 1
SELECT extract(hour FROM placed_at AT TIME ZONE 'America/New_York'), count(*) FROM orders GROUP BY 1;

-- Running sign-ups: 1
SELECT date_trunc('month', signed_up_at), sum(count(*)) OVER (ORDER BY date_trunc('month', signed_up_at))
FROM customers GROUP BY 1;

-- Orders over last month's: 1
WITH months AS (SELECT date_trunc('month', placed_at) AS month, count(*) AS n FROM orders
                WHERE placed_at >= '2024-01-01' AND placed_at < '2025-01-01' GROUP BY 1)
SELECT month, n::numeric / lag(n) OVER (ORDER BY month) FROM months;

-- Moving average of daily orders: 1
SELECT day, avg(n) OVER (ORDER BY day ROWS 6 PRECEDING)
FROM (SELECT placed_at::date AS day, count(*) AS n FROM orders
      WHERE placed_at >= '2024-11-01' AND placed_at < '2025-01-01' GROUP BY 1) days;

-- Spine of days: 1
SELECT d::date, count(o.id) FROM generate_series(date '2024-12-01', date '2024-12-31', interval '1 day') d
LEFT JOIN orders o ON o.placed_at::date = d::date GROUP BY 1 ORDER BY 1;

-- Spine of months: 1
SELECT m, coalesce(sum(amount), 0) FROM generate_series(timestamptz '2024-01-01', '2024-12-01', '1 month') m
LEFT JOIN orders ON date_trunc('month', placed_at) = m GROUP BY 1;

-- Spine of countries: 1
SELECT n.name, count(c.id) FROM countries n LEFT JOIN customers c ON c.country = n.code GROUP BY 1;

-- Customers at each month's start: 1
SELECT m, count(c.id) FROM generate_series(timestamptz '2024-01-01', '2024-12-01', '1 month') m
LEFT JOIN customers c ON signed_up_at < m AND (churned_at IS NULL OR churned_at >= m) GROUP BY 1;

-- Return rate: 0
SELECT avg((status = 'returned')::int) FROM orders;

-- Return rate by category: 1
SELECT category, 100.0 * count(*) FILTER (WHERE status = 'returned') / count(*)
FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1;

-- Churn rate by source: 1
SELECT source, count(churned_at)::float / count(*) FROM customers GROUP BY 1;

-- Newsletter rate by country: 1
SELECT country, avg(CASE WHEN newsletter THEN 1.0 ELSE 0 END) FROM customers GROUP BY 1;

-- Gift rate by month: 1
SELECT extract(month FROM placed_at), avg(is_gift::int) FROM orders GROUP BY 1;

-- Discount rate by device: 1
SELECT device, sum(discount) / nullif(sum(amount), 0) FROM orders GROUP BY 1;

-- Conversion by source: 1
SELECT source, count(DISTINCT o.customer_id)::numeric / count(DISTINCT c.id)
FROM customers c LEFT JOIN orders o ON o.customer_id = c.id GROUP BY 1;

-- Share of customers by tier: 1
SELECT tier, 100.0 * count(*) / sum(count(*)) OVER () FROM customers GROUP BY 1;

-- Share of revenue by category: 1
SELECT category, sum(amount) / sum(sum(amount)) OVER () FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1;

-- Share of orders by device: 1
SELECT device, round(100.0 * count(*) / (SELECT count(*) FROM orders), 1) FROM orders GROUP BY 1;

-- Share of devices in each year: 2
SELECT year, device, n / sum(n) OVER (PARTITION BY year)
FROM (SELECT extract(year FROM placed_at) AS year, device, count(*) AS n FROM orders GROUP BY 1, 2) counts;

-- Top products by orders: 1
SELECT p.name, count(*) FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1 ORDER BY 2 DESC LIMIT 10;

-- Top products by revenue: 1
SELECT p.name, sum(amount) FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1 ORDER BY 2 DESC LIMIT 5;

-- Top countries by buyers: 1
SELECT country, count(DISTINCT c.id) FROM orders o JOIN customers c ON c.id = o.customer_id
GROUP BY 1 ORDER BY 2 DESC LIMIT 5;

-- Tiers in the top countries: 2
SELECT country, tier, count(*) FROM customers
WHERE country IN (SELECT country FROM customers GROUP BY 1 ORDER BY count(*) DESC LIMIT 3) GROUP BY 1, 2;

-- Best product of each category: 2
SELECT category, name, n
FROM (SELECT category, p.name, count(*) AS n, rank() OVER (PARTITION BY category ORDER BY count(*) DESC) AS place
      FROM orders o JOIN products p ON p.id = o.product_id GROUP BY 1, 2) ranked
WHERE place = 1;

-- Median amount: 0
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY amount) FROM orders;

-- High percentiles of amount: 0
SELECT percentile_cont(0.9) WITHIN GROUP (ORDER BY amount), percentile_cont(0.99) WITHIN GROUP (ORDER BY amount)
FROM orders;

-- Median amount by device: 1
SELECT device, percentile_cont(0.5) WITHIN GROUP (ORDER BY amount) FROM orders GROUP BY 1;

-- Quartiles of age by tier: 1
SELECT tier, percentile_cont(0.25) WITHIN GROUP (ORDER BY age), percentile_cont(0.75) WITHIN GROUP (ORDER BY age)
FROM customers GROUP BY 1;

-- Slow deliveries by quarter: 1
SELECT date_trunc('quarter', placed_at), percentile_cont(0.95) WITHIN GROUP (ORDER BY delivered_at - placed_at)
FROM orders GROUP BY 1;

-- Lifetime value: 0
SELECT avg(spent), percentile_cont(0.5) WITHIN GROUP (ORDER BY spent)
FROM (SELECT customer_id, sum(amount) AS spent FROM orders GROUP BY 1) buyers;

-- Youngest and oldest: 0
SELECT min(age), max(age) FROM customers;

-- Smallest and largest order: 0
SELECT min(amount), max(amount) FROM orders;

-- Days from the first order to the last: 0
SELECT max(placed_at)::date - min(placed_at)::date FROM orders;

-- Slowest delivery by device: 1
SELECT device, max(delivered_at - placed_at) FROM orders GROUP BY 1;

-- Buyers: 0
SELECT count(DISTINCT customer_id) FROM orders WHERE placed_at >= '2024-01-01' AND placed_at < '2025-01-01';

-- Products sold: 0
SELECT count(DISTINCT product_id) FROM orders;

-- Countries served: 0
SELECT count(DISTINCT country) FROM customers;

-- Products sold by device: 1
SELECT device, count(DISTINCT product_id) FROM orders GROUP BY 1;

-- Days with orders: 0
SELECT count(DISTINCT placed_at::date) FROM orders;

-- Spread of amounts: 0
SELECT stddev(amount) FROM orders;

-- Spread of age by tier: 1
SELECT tier, avg(age), stddev(age) FROM customers GROUP BY 1;

-- Variance of ratings by device: 1
SELECT device, variance(rating) FROM orders GROUP BY 1;

-- Quantity and amount: 0
SELECT corr(quantity, amount) FROM orders;

-- Customers by region and tier, rolled up: 2
SELECT region, tier, count(*) FROM customers JOIN countries ON code = country GROUP BY ROLLUP (1, 2);

-- Revenue by year and category, rolled up: 2
SELECT extract(year FROM placed_at), category, sum(amount)
FROM orders o JOIN products p ON p.id = o.product_id GROUP BY ROLLUP (1, 2);

-- Cube of device and gift: 2
SELECT device, is_gift, count(*), avg(amount) FROM orders GROUP BY CUBE (1, 2);

-- Customers by tier and by source: 2
SELECT tier, source, count(*) FROM customers GROUP BY GROUPING SETS ((tier), (source), ());

-- Retention by quarterly cohort: 2
SELECT date_trunc('quarter', signed_up_at), date_trunc('quarter', placed_at), count(DISTINCT c.id)
FROM orders o JOIN customers c ON c.id = o.customer_id GROUP BY 1, 2;

-- Still there after 90 days: 1
SELECT date_trunc('month', signed_up_at),
       avg((churned_at IS NULL OR churned_at > signed_up_at + interval '90 days')::int)
FROM customers WHERE signed_up_at < '2024-10-01' GROUP BY 1;

-- Repeat buyers: 0
SELECT avg((n > 1)::int) FROM (SELECT customer_id, count(*) AS n FROM orders GROUP BY 1) buyers;

-- Buyers by their number of orders: 1
SELECT least(n, 10), count(*) FROM (SELECT customer_id, count(*) AS n FROM orders GROUP BY 1) buyers GROUP BY 1;

-- New buyers by month: 1
SELECT date_trunc('month', first_at), count(*)
FROM (SELECT customer_id, min(placed_at) AS first_at FROM orders GROUP BY 1) buyers GROUP BY 1;

-- Days between orders: 0
SELECT avg(extract(epoch FROM gap) / 86400)
FROM (SELECT placed_at - lag(placed_at) OVER (PARTITION BY customer_id ORDER BY placed_at) AS gap FROM orders) gaps;

-- Customers who never bought: 1
SELECT tier, count(*) FROM customers c
WHERE NOT EXISTS (SELECT FROM orders WHERE customer_id = c.id) GROUP BY 1;
