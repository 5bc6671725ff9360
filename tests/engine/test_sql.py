import pytest

from outbox.core import sql

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("query", [" SELECT 1", "\nselect 1", "WITH one AS (SELECT 1) SELECT * FROM one"])
def test_a_query_returns_its_rows_however_it_starts(query):
    assert sql.run(query) == [(1,)]


@pytest.mark.parametrize(("values", "found"), [([], []), (range(40_000), [(1,)]), (["1'"], [])], ids=len)
def test_any_number_of_keys_may_follow_in(values, found):
    listed, params = sql.among(values)
    assert sql.run(f"SELECT 1 WHERE '1' IN {listed}" if params else f"SELECT 1 WHERE 1 IN {listed}", params) == found
