"""What the Costs page says that a declaration would save, beside what it then saves."""

from pgveil.console import bought
from pgveil.console.snapshot import Period, open_snapshot
from support.proxy import deploy, eventually

PEOPLE = """
    CREATE TABLE people AS
    SELECT id, 'plan ' || id % 2 AS plan, 20 + id % 40 AS age FROM generate_series(1, 40000) id;
    ALTER TABLE people ADD PRIMARY KEY (id), ALTER plan SET NOT NULL;
    SELECT pgveil.protect('people', 'id')
"""
QUERIES = {
    "A range for public.people.age": "SELECT avg(years) FROM (SELECT age AS years FROM people) p",
    "Known values of public.people.plan": "SELECT plan, count(*) FROM people GROUP BY 1",
}
ADVICE_TAKEN = """
    SELECT pgveil.set_range('people', 'age', 18, 65);
    CREATE TABLE plans (name text PRIMARY KEY); INSERT INTO plans VALUES ('plan 0'), ('plan 1');
    ALTER TABLE people ADD FOREIGN KEY (plan) REFERENCES plans; SELECT pgveil.expose('plans')
"""


def test_the_advice_names_the_columns_and_taking_it_saves_budget(server):
    def cost(query):
        with deployed.connect(options="-c pgveil.reuse=off") as analyst:
            analyst.execute(query)
            paid = "SELECT rho FROM pgveil.statements WHERE analyst = %s"
            return float(run(paid, [analyst.info.user]).fetchone()[0])

    def advice():
        with open_snapshot(deployed.dsn) as snapshot:
            listed = bought.sections(snapshot, Period())[1].blocks[0]
            return {row[0].text: float(row[3].text) for row in getattr(listed, "rows", [])}

    with deploy(server) as deployed:
        (run := deployed.steward.execute)(PEOPLE)
        with deployed.serving():
            before = {name: cost(query) for name, query in QUERIES.items()}
            eventually(lambda: advice().keys() == QUERIES.keys())
            estimates = advice()
            run(ADVICE_TAKEN)
            with deployed.connect() as analyst:
                eventually(lambda: analyst.execute("SELECT to_regclass('plans')").fetchone()[0])
            for name, query in QUERIES.items():
                assert estimates[name] / 2 < before[name] - cost(query), name
                assert estimates[name] <= 1.01 * before[name], name
        assert advice().keys() == {"Known values of public.people.plan"}
