-- What pgveil.target_error is in an analyst's new sessions: a number or 'off'. NULL is the built-in target.
ALTER TABLE pgveil._analysts ADD target_error text;
