-- Some answers that version 20 stored hold wrong figures, or the column aliases of the analyst who asked first.
DELETE FROM pgveil._answers;
