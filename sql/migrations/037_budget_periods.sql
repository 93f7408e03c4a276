ALTER TABLE pgveil._config ADD budget_months int;  -- The length of a budget period. NULL: budgets are for the whole person.

-- All three are NULL in a row from a time without budget periods.
ALTER TABLE pgveil.ledger
    ADD periods daterange,  -- Those whose timed rows it could read.
    ADD weight int,  -- Each of them pays this many times rho.
    ADD charges_all boolean;  -- Every other period pays rho.

-- Running totals of the ledger, while there are budget periods. A period has spent what the spans that hold it have.
CREATE TABLE pgveil._span_spend (
    analyst text,
    kind text,
    span daterange,
    charged_at timestamptz NOT NULL,
    rho numeric NOT NULL,  -- Since the last renewal before `charged_at`.
    cap_rho numeric NOT NULL,
    cap_delta numeric NOT NULL,
    PRIMARY KEY (analyst, kind, span)
) WITH (fillfactor = 50);

-- The periods of charges up to `last_charge` that read these tables were judged by time columns that have changed since.
CREATE TABLE pgveil._retimed (tables text[] NOT NULL, last_charge bigint NOT NULL);
