-- Looker, on pgjdbc.

-- free: ping
SELECT 1;

-- free: its own session, for the test of cancelling
SELECT usename, state FROM pg_stat_activity WHERE pid = pg_backend_pid();

-- free: tables
SELECT table_name, table_type FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1;

-- 42501: a persistent derived table
CREATE TABLE public.scratch AS SELECT genre, count(*) FROM loans GROUP BY 1;

-- paid: an explore, grouped by more than it shows
SELECT branches.city AS "branches.city", (TO_CHAR(DATE_TRUNC('month', loans.taken_at), 'YYYY-MM')) AS "loans.month",
       COALESCE(SUM(loans.days), 0) AS "loans.days"
FROM public.loans AS loans
LEFT JOIN public.members AS members ON loans.member_id = members.id
LEFT JOIN public.branches AS branches ON members.branch_id = branches.id
GROUP BY 1, (DATE_TRUNC('month', loans.taken_at)) ORDER BY 3 DESC, 2, 1 FETCH NEXT 10 ROWS ONLY;

-- 0A000: a symmetric aggregate
SELECT SUM(DISTINCT hashtext(members.id::text)::numeric + members.branch_id) - SUM(DISTINCT hashtext(members.id::text)::numeric)
FROM public.members AS members LEFT JOIN public.loans AS loans ON loans.member_id = members.id;
