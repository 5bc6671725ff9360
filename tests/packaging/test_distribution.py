"""What is built from this tree, installed away from it. Nothing here reaches a package index."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import requests
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.databases import query
from tests.support.processes import PATIENCE, ROOT, until
from tests.support.site import Site

pytestmark = pytest.mark.slow

PACKAGES = ("outbox", "escrow", "capabilities")
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps"]


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(source, folder):
    run(*PIP, "wheel", *OFFLINE, "--no-build-isolation", source, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def sources():
    """The files that a commit of the tree as it stands would hold."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("This is not a git checkout.")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def clone(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in sources:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "All"]):
        run(*git, *step, cwd=folder)
    # Files that running the site leaves in a clone.
    for name in (".env", "waybill-data/secret_key", "my-data/secret_key", "outbox/__pycache__/api.pyc"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("Not for others")
    return folder


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=clone)
    [archive] = folder.iterdir()
    return archive


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    return build_wheel(sdist, tmp_path_factory.mktemp("wheel"))


def requirements(distribution, extras=()):
    for each in map(Requirement, distribution.requires or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield each


def ours(wheel):
    [folder] = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    return metadata.PathDistribution(folder)


@pytest.fixture
def installed(wheel, tmp_path):
    """The site, in a virtual environment that has the wheel and links to what it requires, and no extra."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    library = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    needed = list(requirements(ours(wheel)))
    for requirement in needed:
        distribution = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(distribution.version), requirement
        needed += [each for each in requirements(distribution, requirement.extras) if each not in needed]
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (library / top).exists():
                (library / top).symlink_to(distribution.locate_file(top))
    run(*PIP, "--python", home / "bin/python", "install", *OFFLINE, wheel, cwd=tmp_path)
    (tmp_path / "work").mkdir()
    with Site(tmp_path / "work") as site:
        site.command = [home / "bin/waybill"]
        del site.env["PYTHONPATH"]
        yield site


def test_the_sdist_has_the_sources_and_nothing_that_was_left_in_the_clone(sdist, sources):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == {name for name in sources if not name.startswith(".ci/")} | {"PKG-INFO"}


def test_the_wheel_has_every_file_of_the_packages_and_the_sites_templates(wheel, sources):
    names = {name for name in contents(wheel) if ".dist-info/" not in name}
    templates = {f"outbox/site/{name}" for name in sources if name.startswith("templates/")}
    assert names == {name for name in sources if name.split("/")[0] in PACKAGES} | templates
    assert {f"{package}/py.typed" for package in PACKAGES} < names


def test_a_git_url_gives_the_very_same_wheel(clone, wheel, tmp_path):
    assert contents(build_wheel(f"git+{clone.as_uri()}", tmp_path)) == contents(wheel)


def test_what_is_imported_is_what_is_declared(wheel):
    imported = set()
    for name, source in contents(wheel).items():
        for node in ast.walk(ast.parse(source)) if name.endswith(".py") else ():
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    providers = metadata.packages_distributions()
    # botocore is a part of boto3, the stubs are imported only by a type checker, and OpenTelemetry only if it is there.
    imported -= {*PACKAGES, *sys.stdlib_module_names, "botocore", "django_stubs_ext", "opentelemetry"}
    used = {canonicalize_name(providers[top][0]) for top in imported}
    declared = {canonicalize_name(each.name) for each in requirements(ours(wheel), ["didcomm", "postgres", "s3"])}
    # These are imported on our behalf: for the schedules, by the database's engine, and as middleware.
    assert used | {"croniter", "psycopg", "whitenoise"} == declared


def test_the_installed_wheel_runs_the_demo_and_names_a_missing_extra(installed):
    up = installed.up("--demo")
    with requests.Session() as browser:
        login = f"{up.url}/admin/login/?next=/admin/"
        form = {"username": "admin", "password": up.password}
        browser.post(login, form | {"csrfmiddlewaretoken": browser.get(login).cookies["csrftoken"]})
        assert "Fake remote" in browser.get(f"{up.url}/admin/").text
        for path in ("demo/", "demo/registry/", "static/outbox/board.js", "static/capabilities/admin.css"):
            assert browser.get(f"{up.url}/{path}", allow_redirects=False).status_code == 200, path
    until(lambda: "demo.branch_up" in up.output)
    assert (installed.path / "waybill-data/demo/branch/waybill.sqlite3").exists()
    database = f"sqlite:///{installed.path}/waybill-data/demo/waybill.sqlite3"
    until(lambda: query(database, "SELECT 1 FROM outbox_message WHERE state = 'delivered'"))
    assert (up.stop(), "Traceback" in up.output) == (0, False), up.output

    for name, value, extra in (
        ("WAYBILL_REMOTES", '{"cloud": {"URL": "s3://bucket"}}', "s3"),
        ("DATABASE_URL", "postgresql://localhost/waybill", "postgres"),
    ):
        installed.env[name] = value
        said = installed.manage("check", check=False).stderr
        assert (name in said, extra in said.partition(name)[2], "Traceback" in said) == (True, True, False), said
