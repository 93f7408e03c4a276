CREATE TABLE users (id bigserial PRIMARY KEY, email varchar(254) UNIQUE, is_active boolean, date_joined timestamptz,
                    settings jsonb, invited_by_id bigint REFERENCES users);
CREATE TABLE teams (id bigserial PRIMARY KEY, name varchar(50), owner_id bigint REFERENCES users);
CREATE TABLE tags (id bigserial PRIMARY KEY, name varchar(50), created_by_id bigint REFERENCES users);
CREATE TABLE posts (id bigserial PRIMARY KEY, user_id bigint NOT NULL REFERENCES users, created_at timestamptz, views int);
CREATE TABLE posts_tags (id bigserial PRIMARY KEY, post_id bigint NOT NULL REFERENCES posts,
                         tag_id bigint NOT NULL REFERENCES tags, UNIQUE (post_id, tag_id));
CREATE TABLE comments (id bigserial PRIMARY KEY, user_id bigint REFERENCES users, post_id bigint REFERENCES posts, body text);
CREATE TABLE follows (from_user_id bigint REFERENCES users, to_user_id bigint REFERENCES users);
ALTER TABLE users ADD team_id bigint REFERENCES teams, ADD pinned_id bigint REFERENCES posts;

INSERT INTO teams (name) VALUES ('red'), ('green'), ('blue');
INSERT INTO users (email, is_active, date_joined, settings, team_id)
SELECT format('u%s@%s.example', n, n % 2), n % 7 > 0, timestamptz '2024-01-01 12:00Z' + n * interval '14 hours',
       jsonb_build_object('theme', (ARRAY['dark', 'light'])[n % 3]), nullif(n % 4, 0)
FROM generate_series(1, 150) n;
INSERT INTO tags (name, created_by_id) VALUES ('sql', 1), ('python', 2), ('ruby', 3);
INSERT INTO posts (user_id, created_at, views)
SELECT id, date_joined + n * interval '9 days', id * n % 40 FROM users, generate_series(1, id % 5) n;
INSERT INTO posts_tags (post_id, tag_id) SELECT p.id, t.id FROM posts p, tags t WHERE p.id % (t.id + 1) = 0;
INSERT INTO comments (user_id, post_id, body) SELECT 1 + id * 7 % 100, id, repeat('x', views) FROM posts;
INSERT INTO follows SELECT id, id + n FROM users, generate_series(1, id % 3) n WHERE id < 140;
SELECT pgveil.protect('users', person => 'id', ignore => '{tags.created_by_id, teams.owner_id}',
                      via => '{comments.user_id, follows.from_user_id}');
SELECT pgveil.expose('tags'), pgveil.expose('teams');
