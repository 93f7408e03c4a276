"""A schema as Django or Rails would make it: key cycles, `created_by` everywhere, many-to-many tables."""

import pytest

IGNORE = "ignore => '{tags.created_by_id, teams.owner_id}'"
SETTLED = f"{IGNORE}, via => '{{comments.user_id, follows.from_user_id}}'"


@pytest.fixture
def site(steward):
    key = "DEFERRABLE INITIALLY DEFERRED"
    steward.run(f"""
        CREATE TABLE users (id bigserial PRIMARY KEY, invited_by_id bigint REFERENCES users {key});
        CREATE TABLE teams (id bigserial PRIMARY KEY, name text, owner_id bigint REFERENCES users {key});
        CREATE TABLE tags (id bigserial PRIMARY KEY, name text, created_by_id bigint REFERENCES users {key});
        CREATE TABLE tag_aliases (tag_id bigint REFERENCES tags {key}, alias text);
        CREATE TABLE posts (id bigserial PRIMARY KEY, user_id bigint NOT NULL REFERENCES users {key});
        CREATE TABLE posts_tags (post_id bigint REFERENCES posts {key}, tag_id bigint REFERENCES tags {key},
                                 UNIQUE (post_id, tag_id));
        CREATE TABLE comments (id bigserial PRIMARY KEY, user_id bigint REFERENCES users {key},
                               post_id bigint REFERENCES posts {key},
                               parent_id bigint REFERENCES comments {key});
        CREATE TABLE flags (comment_id bigint REFERENCES comments {key});
        CREATE TABLE follows (from_user_id bigint REFERENCES users {key},
                              to_user_id bigint REFERENCES users {key});
        ALTER TABLE users ADD team_id bigint REFERENCES teams {key},
                          ADD pinned_id bigint REFERENCES posts {key};
    """)
    return steward


def dry_run(site, call):
    before = site.policy()
    report = site.value(f"SELECT pgveil.{call}, dry_run => true)")
    assert (site.policy(), site.notices) == (before, [])
    return report.replace("public.", "").splitlines()


def test_a_dry_run_shows_every_path_and_every_doubt_at_once(site):
    site.run("SELECT pgveil.expose('teams'); ALTER TABLE flags ENABLE ROW LEVEL SECURITY")
    assert dry_run(site, "protect('users', 'id'") == [
        "users: person id",
        "comments: AMBIGUOUS: comments.post_id (to posts) or comments.user_id (to users)",
        "follows: AMBIGUOUS: follows.from_user_id (to users) or follows.to_user_id (to users)",
        "posts_tags: AMBIGUOUS: posts_tags.post_id (to posts) or posts_tags.tag_id (to tags)",
        "flags (comment_id) -> comments -> ?; REFUSED: row-level security would filter its rows",
        "posts (user_id) -> users",
        "tag_aliases (tag_id) -> tags (created_by_id) -> users",
        "tags (created_by_id) -> users",
        "teams (owner_id) -> users; now public",
    ]


def test_a_settled_dry_run_shows_the_paths_that_protect_then_declares(site):
    root, *lines = dry_run(site, f"protect_rows('users', {SETTLED}")
    paths, left_out = lines[:5], lines[5:]
    assert [line.partition(": LEFT OUT: ")[0] for line in left_out] == ["tags", "teams"]
    site.run(f"SELECT pgveil.protect_rows('users', {SETTLED})")
    assert root == "users: a person per row"
    assert paths == [path for (path,) in site.rows("SELECT path FROM pgveil.tables WHERE path IS NOT NULL")]


def test_tables_behind_ignored_keys_are_about_nobody(site):
    site.run(f"SELECT pgveil.protect('users', 'id', {SETTLED})")
    site.run("SELECT pgveil.protect('users', 'id')")
    assert site.declared() == {"users", "posts", "posts_tags", "comments", "flags", "follows"}
    assert (site.visible("users"), site.visible("posts_tags")) == (["id", "team_id"], ["post_id", "tag_id"])
    site.run("SELECT pgveil.expose('tag_aliases'), pgveil.expose('tags')")
    assert (site.visible("tags"), site.table("tags").problem) == (["id", "name"], None)
    assert site.listed("tags", "ignored_keys") == ["(created_by_id) -> users"]
    site.refused("55000", "SELECT pgveil.show('tags', 'created_by_id')")


def test_a_public_table_stays_public_and_loses_the_ignored_key(site):
    site.run("SELECT pgveil.expose('tags'), pgveil.show('tags', 'created_by_id')")
    site.run(f"SELECT pgveil.protect('users', 'id', {SETTLED})")
    tags = site.table("tags")
    assert (tags.ownership, tags.problem, site.visible("tags")) == (None, None, ["id", "name"])


def test_a_key_that_is_no_longer_ignored_leads_to_people_again(site):
    site.run(f"SELECT pgveil.protect('users', 'id', {SETTLED}), pgveil.expose('tags')")
    site.change("SELECT pgveil.unignore('tags', 'created_by_id')")
    assert site.table("tags").problem
    site.run("SELECT pgveil.protect('users', 'id', via => '{teams.owner_id, posts_tags.post_id}')")
    assert site.table("tags").ownership
    assert site.table("teams").ownership


def test_ignoring_a_path_s_key_moves_the_table_to_its_other_one(site):
    site.run(f"SELECT pgveil.protect('users', 'id', {SETTLED})")
    site.run("SELECT pgveil.protect('users', 'id', ignore => '{follows.from_user_id}')")
    assert site.visible("follows") == ["to_user_id"]
