-- By the day, what paid reads spent for want of a column's range or of its values.
CREATE TABLE pgveil._savings (
    day date,
    declaration text CHECK (declaration IN ('range', 'values')),
    "table" text,
    "column" text,
    reads bigint NOT NULL,
    rho numeric NOT NULL,
    PRIMARY KEY (day, declaration, "table", "column")
);
