import os
import re

import pytest
from django.core.exceptions import ImproperlyConfigured

from outbox.site.environment import VARIABLES, Environment
from tests.support.processes import ROOT, clean_environment


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Read a .env file, with the given variables already in the environment."""

    def read(content, encoding="utf-8", **variables):
        monkeypatch.setattr(os, "environ", clean_environment(**variables))
        (tmp_path / ".env").write_bytes(content.encode(encoding))
        return Environment(tmp_path / ".env")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    [
        "PETE_INGEST_TOKEN=$a#b=\n",
        "PETE_INGEST_TOKEN=$a#b=\r\n\r\n# note\r\n",
        "  export  PETE_INGEST_TOKEN = $a#b=  # note",
        "PETE_INGEST_TOKEN='$a#b=' # it's a note",
        'PETE_INGEST_TOKEN="$a#b="\t',
    ],
)
def test_a_dotenv_file_is_read_as_people_save_it(read, line, encoding):
    assert read(line, encoding).values.pete_ingest_token == "$a#b="


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("#k3y", "#k3y"),
        (" # note", ""),
        (r'"a\c\"d"', r'a\c"d'),
        (r'"a\\n" # not "\n"', r"a\n"),
        (r"a\\b\n", r"a\\b\n"),
        (r"'a\n'", r"a\n"),
        ("it's", "it's"),
        ("'a # b'", "a # b"),
    ],
)
def test_a_value_is_kept_as_it_was_typed(read, written, meant):
    assert read(f"WAYBILL_SECRET_KEY={written}").values.waybill_secret_key == meant


def test_json_may_take_several_lines_and_the_last_value_of_a_name_stands(read):
    env = read("WAYBILL_PORT=1\r\nWAYBILL_ESCROW='{\r\n  \"BUYIN_FLOOR\": -0.10\r\n}' # debt\r\n\ufeffWAYBILL_PORT=2")
    assert (env.values.waybill_escrow, env.values.waybill_port) == ({"BUYIN_FLOOR": "-0.10"}, 2)


@pytest.mark.parametrize("typed", ["t0k", '"t0k"', "'t0k'\r", "\ufefft0k\r\n", "t0k\xa0"])
def test_a_variable_is_read_as_a_container_or_a_clipboard_passes_it(read, typed):
    assert read("", PETE_INGEST_TOKEN=typed).values.pete_ingest_token == "t0k"


def test_only_a_near_miss_among_other_programs_variables_is_warned_of(read):
    env = read("DATABSE_URL=x\nTEST_DATABASE_URL=${DATABASE_URL}\nWAYBILL_SECRET_KEY='${kept}'")
    assert (env.errors, env.warnings) == ([], ["DATABSE_URL is not a setting. Did you mean 'DATABASE_URL'?"])
    assert env.values.waybill_secret_key == "${kept}"


@pytest.mark.parametrize(
    "saved", [b"A=caf\xe9\n", b"A=1\r\n" + "B=2\r\n".encode("utf-16-le"), "A=1".encode("utf-16-be")]
)
def test_a_file_in_an_old_encoding_or_in_two_is_refused(read, saved):
    with pytest.raises(ImproperlyConfigured, match="Save it as UTF-8"):
        read(saved.decode("latin-1"), "latin-1")


def test_a_value_that_the_locale_cannot_hold_is_refused_by_cause(read, monkeypatch):
    monkeypatch.setattr(os, "fsencode", lambda text: text.encode("ascii"))
    with pytest.raises(ImproperlyConfigured, match=r"line 2: this locale.*PYTHONUTF8"):
        read("A=1\nWAYBILL_NODE=zoë")


@pytest.mark.parametrize(
    "url", ["postgresql://me:p%40ss@db/shop", "postgres://me:p%40ss@db:5432/shop/?sslmode=require"]
)
def test_a_database_url_may_end_in_a_slash(read, url):
    database = read(f"DATABASE_URL={url}").values.database_url
    assert [database[key] for key in ("NAME", "PASSWORD", "HOST")] == ["shop", "p@ss", "db"]


@pytest.mark.parametrize("end", ["", "/", "/admin", "/admin/"])
def test_the_sites_url_may_be_copied_from_a_browser(read, end):
    assert read(f"WAYBILL_URL=HTTPS://W.example:8443{end}").values.waybill_url.geturl() == "https://w.example:8443"


def test_the_environment_outranks_the_file(read):
    assert read("WAYBILL_PORT=1", WAYBILL_PORT="2").values.waybill_port == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("DATABASE_URL: hunter2", "NAME=value"),
        ('$env:DATABASE_URL = "hunter2"', "NAME=value"),
        ("DATABASE_URL", "NAME=value"),
        ("DATABASE_URL:postgresql://me:hunter2@db/x?sslmode=require", "NAME=value"),
        ('A="hunter2\nDATABASE_URL=x\nB=2"', "do not close on its line"),
        (r'WAYBILL_SECRET_KEY="hunter2\t"', "backslash"),
        (r"WAYBILL_SECRET_KEY='hunter2\\x'", "backslash"),
        (r"WAYBILL_SECRET_KEY='hunter2\'", "backslash"),
        ('A="hunter2', "quotes"),
        ("A='{hunter2\nB=1", "quotes"),
        ('WAYBILL_REMOTES="{"crm": "hunter2"}"', "JSON goes in single quotes"),
        ("A=\u201chunter2\u201d", "curly quotes"),
        ("WAYBILL_DATA_DIR=$HOME/hunter2", "names another variable"),
        ('DATABASE_URL="postgresql://me:${hunter2}@db/x"', "names another variable"),
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_not_repeated(read, line, cause):
    with pytest.raises(ImproperlyConfigured, match=f"line 2: .*{cause}") as caught:
        read(f"\n{line}\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("flag", ["true", "True", "TRUE "])
def test_pete_is_declared_from_its_variables(read, flag):
    env = read("", FEATURE_PETE_NEWS=flag, PETE_INGEST_URL="https://pete.example/", PETE_INGEST_TOKEN="t\n")
    assert env.pete() == {"pete": {"URL": "https://pete.example", "TOKEN": "t"}}


@pytest.mark.parametrize(
    ("variables", "warned"),
    [
        ({"PETE_INGEST_URL": "https://pete.example", "PETE_INGEST_TOKEN": "t"}, []),
        ({"FEATURE_PETE_NEWS": "true", "PETE_INGEST_URL": "https://pete.example"}, ["PETE_INGEST_TOKEN"]),
        ({"FEATURE_PETE_NEWS": "true", "PETE_INGEST_TOKEN": "t", "PETE_INGEST_URL": " "}, ["PETE_INGEST_URL"]),
    ],
)
def test_pete_stays_off_unless_it_is_switched_on_and_whole(read, variables, warned):
    env = read("", **variables)
    assert (env.pete(), env.errors) == ({}, [])
    assert re.findall(r"PETE_INGEST_\w+", " ".join(env.warnings)) == warned


def test_the_example_file_names_every_variable():
    assert sorted(re.findall(r"(?m)^# ?([A-Z_]+)=", (ROOT / ".env.example").read_text())) == sorted(VARIABLES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("WAYBILL_DATADIR=x", "Did you mean 'WAYBILL_DATA_DIR'?"),
        ("database_url=x", "Did you mean 'DATABASE_URL'?"),
        ("DATABASE_URL=mysql://me:hunter2@db/x", "must start with postgresql://"),
        ("DATABASE_URL=sqlite://data.db", "four slashes"),
        ("DATABASE_URL=postgresql://me:hunter2@db", "names no database"),
        ("WAYBILL_DATA_DIR=.env/data", "Not a directory. Set WAYBILL_DATA_DIR"),
        ("WAYBILL_ALLOWED_HOSTS=https://waybill.example", "no scheme or port"),
        ("FEATURE_PETE_NEWS=ture", "must be true or false"),
        ("WAYBILL_TIME_ZONE=Berlin", "a name like Europe/Berlin"),
        ('WAYBILL_REMOTES={"crm": {"URL": "crm.example"}}', "['crm']['URL'] must start with"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(site, line, said):
    (site.path / ".env").write_text(line)
    for command in ("check", "up"):
        done = site.manage(command, check=False)
        assert (done.returncode, said in done.stderr) == (1, True), done.stderr
        assert not re.search("Traceback|hunter2", done.stderr)


@pytest.mark.slow
def test_the_demo_has_its_own_folder_and_none_of_the_real_remotes(site):
    site.env |= {"WAYBILL_DEMO": "true", "DATABASE_URL": "postgresql:///real", "WAYBILL_REMOTES": '{"crm": {}}'}
    (site.path / "waybill-data").mkdir()
    assert site.setting("DATABASES")["default"]["NAME"] == str(site.path / "waybill-data/demo/waybill.sqlite3")
    assert site.setting("OUTBOX")["REMOTES"] == {}


@pytest.mark.slow
def test_petes_escrow_is_polled_beside_any_other(site):
    site.env |= {"FEATURE_PETE_NEWS": "true", "PETE_INGEST_URL": "https://pete.example", "PETE_INGEST_TOKEN": "t"}
    site.env["WAYBILL_ESCROW"] = '{"REMOTES": ["casino"], "MAX_EXPOSURE": null}'
    assert site.setting("ESCROW") == {"REMOTES": ["casino", "pete"], "MAX_EXPOSURE": None}
