"""A schema as Django or Rails would make it, and queries as they write them."""

import pytest

from support.proxy import sqlstate


@pytest.mark.parametrize(
    "sql",
    [
        """SELECT COUNT(*) AS "__count" FROM "users"
           WHERE ("users"."is_active" AND UPPER("users"."email"::text) LIKE UPPER('%@1.%'))""",
        """SELECT DATE_TRUNC('month', "users"."date_joined" AT TIME ZONE 'UTC') AS "month",
           COUNT("users"."id") AS "n" FROM "users" GROUP BY 1 ORDER BY 1 ASC""",
        "SELECT settings ->> 'theme', count(*) FROM users GROUP BY 1 ORDER BY 1",
        """SELECT teams.name, count(DISTINCT users.id), count(posts.id), avg(views) FROM users
           LEFT OUTER JOIN teams ON teams.id = users.team_id LEFT OUTER JOIN posts ON posts.user_id = users.id
           GROUP BY teams.name ORDER BY 1""",
        """SELECT tags.id, tags.name, sum(views), count(DISTINCT user_id) FROM posts
           INNER JOIN posts_tags ON post_id = posts.id INNER JOIN tags ON tags.id = tag_id
           GROUP BY tags.id ORDER BY 3 DESC""",
        """SELECT a.tag_id, b.tag_id, count(*) FROM posts_tags a JOIN posts_tags b USING (post_id)
           WHERE a.tag_id < b.tag_id GROUP BY 1, 2 ORDER BY 1, 2""",
        """SELECT COUNT(*) FROM (SELECT DISTINCT users.id FROM users
           INNER JOIN posts ON user_id = users.id WHERE views > 20) subquery""",
        """SELECT COUNT(*) FROM users
           WHERE NOT EXISTS (SELECT 1 AS "a" FROM comments U0 WHERE U0.user_id = (users.id) LIMIT 1)""",
        """SELECT n, count(*) FROM (SELECT count(from_user_id) AS n FROM users
           LEFT JOIN follows ON from_user_id = id GROUP BY id) t GROUP BY 1 ORDER BY 1""",
        """SELECT avg((SELECT views FROM posts WHERE user_id = users.id ORDER BY created_at DESC LIMIT 1))
           FROM users""",
        """SELECT count(DISTINCT users.id), avg(length(body)) FROM users
           JOIN posts ON posts.user_id = users.id JOIN comments ON comments.user_id = users.id
           WHERE created_at < date_joined + interval '20 days'""",
    ],
)
def test_ordinary_questions_are_answered(check, sql):
    check(sql)


def test_every_tag_can_be_listed_with_its_count(check):
    check(
        "SELECT name, count(post_id) FROM tags LEFT JOIN posts_tags ON tag_id = tags.id GROUP BY 1 ORDER BY 1"
    )
    check("""
        SELECT name, coalesce(n, 0) FROM tags
        LEFT JOIN (SELECT tag_id, count(*) AS n FROM posts_tags WHERE tag_id > 1 GROUP BY 1) t ON tag_id = id
        ORDER BY 1""")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM comments JOIN posts ON posts.id = post_id",
        "SELECT count(*) FROM follows JOIN users ON id = to_user_id",
        "SELECT count(*) FROM users WHERE invited_by_id = 1",
        "SELECT created_by_id FROM tags",
    ],
)
def test_keys_to_other_people_are_hidden(analyst, sql):
    assert sqlstate(analyst, sql) == "42703"
