import pytest

from swarmctl.contention.imported.postgres.statements import parameters_in, rows_of

PARAMETERS = parameters_in("unnamed portal with parameters: $1 = '7', $2 = 'it''s, $3 = ''', $3 = NULL, $4 = 'cut...'")


@pytest.mark.parametrize(
    ("sql", "name", "use"),
    [
        ("update Counters set N = n + 1 where ID = 7", "counters(id=7)", "adds"),
        ('UPDATE public."Counters" c SET n = c.n - $3, at = now() WHERE c.id = $1::int', "Counters(id=7)", "subtracts"),
        ("UPDATE t SET n = n + -2.5 WHERE id = 7", "t(id=7)", "subtracts"),
        ("UPDATE t SET n = n - '-2'::numeric, m = m + $1 WHERE id = 7", "t(id=7)", "adds"),
        ("UPDATE t SET due = due + interval '1 hour' WHERE id = 7", "t(id=7)", "sets"),
        ("UPDATE t SET due = due + $3::interval WHERE id = 7", "t(id=7)", "sets"),
        ("UPDATE t SET due = due + '1 hour' WHERE id = 7", "t(id=7)", "sets"),
        ("UPDATE t SET tags = tags - $2 WHERE id = 7", "t(id=7)", "sets"),
        (
            "UPDATE a.t SET n = (COALESCE(n, 0) + 0.5) WHERE (k = 'x' AND -3 = b) /* k = 9 */",
            "a.t(b=-3, k='x')",
            "adds",
        ),
        ("UPDATE t SET n = n + 1 WHERE name IN ($2)", "t(name='it''s, $3 = ''')", "adds"),
        ("BEGIN; UPDATE t SET n = 1 + n WHERE id = '7'::varchar(9); COMMIT", "t(id=7)", "adds"),
        ("INSERT INTO t (k, n) VALUES ($1, 1) ON CONFLICT (k) DO UPDATE SET n = t.n + excluded.n", "t(k=7)", "adds"),
        ("INSERT INTO t AS o (n, k) VALUES (1, 'a') ON CONFLICT (k) DO UPDATE SET n = o.n + 1", "t(k='a')", "adds"),
        ("UPDATE t SET n = n + 1 WHERE id = 7 RETURNING n", "t(id=7)", "checks"),
        ("UPDATE t SET n = n - 5 WHERE id = 7 AND n >= 5", "t(id=7)", "checks"),
        ("WITH u AS (UPDATE t SET n = n + 1 WHERE id = 7 RETURNING n) SELECT * FROM u", "t(id=7)", "checks"),
        ("UPDATE t SET n = 5, version = version + 1 WHERE id = 7 AND version = 3", "t(id=7)", "sets"),
        ("UPDATE t SET n = 100 - n WHERE id = 7", "t(id=7)", "sets"),
        ("UPDATE t SET n = n * 2 + 1 WHERE id = 7", "t(id=7)", "sets"),
        ("DELETE FROM t WHERE id = 7", "t(id=7)", "sets"),
        ("SELECT n FROM t WHERE id = 7 FOR UPDATE", "t(id=7)", "locks"),
        ("SELECT n FROM t WHERE id = 7 LIMIT 1 FOR UPDATE", "t(id=7)", "locks"),
        ("UPDATE t SET s = 'run' WHERE id = (SELECT id FROM t WHERE s = 'new' LIMIT 1 FOR UPDATE)", "t(?)", "picks"),
        ("SELECT n FROM t WHERE user_id = 7 LIMIT 21 FOR UPDATE", "t(user_id=7)", "locks"),
        ("SELECT n FROM t WHERE user_id = 7 ORDER BY id LIMIT 1 FOR UPDATE", "t(user_id=7)", "locks"),
        ("SELECT n FROM t WHERE email = 'a' LIMIT 1 FOR UPDATE", "t(email='a')", "locks"),
        ("SELECT id FROM t WHERE status = 'new' LIMIT 1 FOR UPDATE", "t(status='new')", "picks"),
        ("SELECT id FROM t WHERE kind = 3 ORDER BY due LIMIT 1 FOR UPDATE", "t(kind=3)", "picks"),
        (
            "MERGE INTO t USING (VALUES ($1, 5)) AS s(id, n) ON t.id = s.id WHEN MATCHED THEN UPDATE SET n = t.n + s.n "
            "WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.n)",
            "t(id=7)",
            "adds",
        ),
        ("MERGE INTO t o USING (SELECT 7 AS k) s ON s.k = o.id WHEN MATCHED THEN UPDATE SET n = 1", "t(id=7)", "sets"),
        ("MERGE INTO t USING s ON t.id = 7 WHEN MATCHED AND n > 0 THEN UPDATE SET n = n - 1", "t(id=7)", "checks"),
        ("MERGE INTO t USING s ON t.id = s.id WHEN MATCHED THEN DELETE", "t(?)", "unnamed"),
        ("UPDATE t SET n = n + 1 WHERE id = 7 OR id = 8", "t(?)", "unnamed"),
        ("UPDATE t SET n = n + 1 WHERE id = $4", "t(id=?)", "unnamed"),
        ("INSERT INTO users (name, password) VALUES ('me', 'secret')", "users(?)", "unnamed"),
    ],
)
def test_a_statement_names_its_row(sql, name, use):
    assert [row[:2] for row in rows_of(sql, PARAMETERS)] == [(name, use)]


@pytest.mark.parametrize(
    "sql",
    [
        "END",
        "SELECT 'update' FROM t",
        "UPDATE t SET (",
        "UPDATE '",
        "GRANT UPDATE ON t TO me",
        "UPDATE t SET n = " + "(" * 5000,
    ],
)
def test_anything_else_names_none(sql):
    assert rows_of(sql, {}) == []
