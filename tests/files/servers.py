"""Real storage on loopback. Each store has a way in of its own, to play somebody else who writes there."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import pwd
import shutil
import sys
import unicodedata
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import boto3
from botocore.config import Config

from outbox.files.backends.base import PRIVATE
from tests.files.gateway import Gateway
from tests.files.storage import PASSWORD, USERNAME, Folder, Server, listens
from tests.support.processes import find_program, free_port


class WsgiDAV(Server):
    prefix = "/dav/"
    digest = False

    def provider(self):
        return str(self.root)

    def command(self):
        config = {
            "host": "127.0.0.1",
            "port": self.port,
            "provider_mapping": {"/dav": self.provider()},
            "http_authenticator": {
                "accept_basic": not self.digest,
                "accept_digest": self.digest,
                "default_to_digest": self.digest,
            },
            "simple_dc": {"user_mapping": {"*": {USERNAME: {"password": PASSWORD}}}},
            "server_args": {"numthreads": 32, "request_queue_size": 128},
            "property_manager": True,
            "verbose": 1,
        }
        (self.home / "wsgidav.json").write_text(json.dumps(config))
        return [sys.executable, "-m", "wsgidav.server.server_cli", "--config", "wsgidav.json"]


class WsgiDAVWithDigest(WsgiDAV):
    digest = True


class Normalising(WsgiDAV):
    """It stores every name in NFC, and tells letter case apart."""

    def provider(self):
        shutil.copy(Path(__file__).with_name("normalising.py"), self.home)
        return {"class": "normalising.Provider", "args": [str(self.root)]}

    def write(self, path, data):
        super().write(unicodedata.normalize("NFC", path), data)

    def mkdir(self, path):
        super().mkdir(unicodedata.normalize("NFC", path))


class Rclone(Server):
    program = find_program("rclone")
    missing = "" if program else "rclone is not installed"

    def command(self):
        # With no cache it sees at once what was written behind its back.
        options = ["--addr", f"127.0.0.1:{self.port}", "--user", USERNAME, "--pass", PASSWORD, "--dir-cache-time", "0s"]
        return [self.program, "serve", "webdav", self.root, "--config", "", *options]


class IgnoringCase(Rclone):
    """It keeps the letter case that a name was given, and finds it by any other."""

    def command(self):
        return [*super().command(), "--vfs-case-insensitive"]


class Apache(Server):
    prefix = "/shared%20files/team"
    own_name = ".DAV"
    scheme = "Basic"
    program = find_program("apache2", "httpd")
    places = ["/usr/lib/apache2/modules", "/usr/lib64/httpd/modules", "/usr/libexec/apache2"]
    modules = next((place for place in places if Path(place, "mod_dav_fs.so").exists()), None)
    missing = "" if program and modules else "Apache with mod_dav is not installed"
    wanted = "mpm_event unixd authn_core authn_file authz_core authz_user auth_basic alias dir deflate dav dav_fs"

    def prepare(self):
        # It refuses to serve as root.
        self.account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        digest = base64.b64encode(hashlib.sha1(PASSWORD.encode()).digest()).decode()
        (self.home / "users").write_text(f"{USERNAME}:{{SHA}}{digest}\n")
        (self.home / "empty").mkdir()
        self.hand_over(self.home, self.root, self.home / "users", self.home / "empty")

    def hand_over(self, *paths):
        for path in paths if self.account else []:
            os.chown(path, self.account.pw_uid, self.account.pw_gid)

    def write(self, path, data):
        super().write(path, data)
        self.hand_over(self.root / path)

    def mkdir(self, path):
        super().mkdir(path)
        self.hand_over(*(self.root / folder for folder in [path, *Path(path).parents]))

    def command(self):
        files = {name: Path(self.modules, f"mod_{name}.so") for name in self.wanted.split()}
        lines = [f"LoadModule {name}_module {file}" for name, file in files.items() if file.exists()]
        if self.account:
            lines += [f"User #{self.account.pw_uid}", f"Group #{self.account.pw_gid}"]
        site = f"""
            ServerName 127.0.0.1
            Listen 127.0.0.1:{self.port}
            PidFile httpd.pid
            DefaultRuntimeDir .
            ErrorLog error.log
            StartServers 1
            DocumentRoot empty
            DavLockDB locks
            Alias "/shared files/team" "{self.root}"
            <Directory "{self.root}">
                Dav On
                DirectoryIndex disabled
                SetOutputFilter DEFLATE
                AuthType {self.scheme}
                AuthName files
                AuthUserFile users
                Require valid-user
            </Directory>
        """
        (self.home / "httpd.conf").write_text("\n".join([*lines, site]))
        (self.home / "httpd.pid").unlink(missing_ok=True)
        return [self.program, "-d", self.home, "-f", "httpd.conf", "-DFOREGROUND"]


class ApacheWithDigest(Apache):
    wanted = f"{Apache.wanted} auth_digest"
    scheme = "Digest"

    def prepare(self):
        super().prepare()
        digest = hashlib.md5(f"{USERNAME}:files:{PASSWORD}".encode()).hexdigest()
        (self.home / "users").write_text(f"{USERNAME}:files:{digest}\n")


class Nginx(Server):
    prefix = "/dav"
    program = find_program("nginx")
    module = Path(program or "").resolve().parent.parent / "lib/nginx/modules/ngx_http_dav_ext_module.so"
    missing = "" if program and module.exists() else "nginx with its dav_ext module is not installed"

    def lists(self, name):
        return not name.startswith(".")

    def command(self):
        (self.home / "users").write_text(f"{USERNAME}:{{PLAIN}}{PASSWORD}\n")
        temporary = [f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")]
        config = f"""
            load_module {self.module};
            daemon off;
            master_process off;
            {"user root;" if os.geteuid() == 0 else ""}
            pid nginx.pid;
            events {{}}
            http {{
                {" ".join(temporary)}
                access_log off;
                client_max_body_size 0;
                server {{
                    listen 127.0.0.1:{self.port};
                    location /dav/ {{
                        alias "{self.root}/";
                        dav_methods PUT DELETE MKCOL COPY MOVE;
                        dav_ext_methods PROPFIND OPTIONS;
                        auth_basic files;
                        auth_basic_user_file users;
                    }}
                }}
            }}
        """
        (self.home / "nginx.conf").write_text(config)
        return [self.program, "-p", self.home, "-e", "error.log", "-c", self.home / "nginx.conf"]


class SabreDAV(Server):
    prefix = "/dav/"
    own_name = ".sabredav"
    program = find_program("php")
    missing = "" if program and Path("/usr/share/php/Sabre/DAV").exists() else "PHP with SabreDAV is not installed"
    user_id = "user@17"

    def folders(self):
        return {self.prefix: str(self.root)}

    def command(self):
        settings = {"username": USERNAME, "password": PASSWORD, "user_id": self.user_id, "folders": self.folders()}
        (self.home / "settings.json").write_text(json.dumps(settings))
        # With no cache of paths it sees at once what was changed behind its back.
        options = ["-ddisplay_errors=0", "-dlog_errors=0", "-dopcache.enable_cli=1", "-drealpath_cache_size=0"]
        return [self.program, *options, "-q", "-S", f"127.0.0.1:{self.port}", Path(__file__).with_name("sabredav.php")]


class LikeNextcloud(SabreDAV):
    """SabreDAV with Nextcloud's URLs and an imitation of its chunked uploads. No registry has Nextcloud itself."""

    prefix = "/remote.php/dav/files/user%4017/"

    def prepare(self):
        self.chunks = self.home / "dav/uploads" / self.user_id
        (self.home / "dav/files").mkdir(parents=True)
        (self.home / "dav/files" / self.user_id).symlink_to(self.root)

    def folders(self):
        return {"/remote.php/dav/": str(self.home / "dav"), "/remote.php/webdav/": str(self.root)}

    def clear(self):
        super().clear()
        shutil.rmtree(self.chunks, ignore_errors=True)
        self.chunks.mkdir(parents=True)

    def uploads(self):
        return [{"UploadId": path.name} for path in self.chunks.glob("[!.]*")]


class SeaweedFS(Server):
    """S3. An outage closes a gateway in front of it, since the server itself takes seconds to come back."""

    program = find_program("weed")
    missing = "" if program else "SeaweedFS (weed) is not installed"
    bucket = "files"
    keys = "the drive/"

    def prepare(self):
        self.ports = {
            f"-{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.settings["URL"] = f"s3://{self.bucket}/the%20drive?endpoint={self.url}&region=us-east-1"
        self.s3 = boto3.Session(USERNAME, PASSWORD, region_name="us-east-1").client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{self.ports['-s3.port']}",
            config=Config(request_checksum_calculation="when_required", proxies={}, defaults_mode="legacy"),
        )
        self.launch()
        self.s3.create_bucket(Bucket=self.bucket)
        # Its cleaner of empty folders can delete a file that has taken such a folder's name.
        tagging = f"http://127.0.0.1:{self.ports['-filer.port']}/buckets/{self.bucket}?tagging"
        request = Request(tagging, method="PUT", headers={"Seaweed-X-Amz-Allow-Empty-Folders": "true"})
        build_opener(ProxyHandler({})).open(request).close()
        # The first write makes a volume. The second then waits until the server has been up for 15 s.
        for key in ("first", "second"):
            self.s3.put_object(Bucket=self.bucket, Key=key, Body=b"1")
        self.clear()

    def __exit__(self, *exc_info):
        super().__exit__()
        for option, port in self.ports.items():
            Path(f"/tmp/seaweedfs-{option[1:].partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def command(self):
        identity = {"name": "us", "credentials": [{"accessKey": USERNAME, "secretKey": PASSWORD}], "actions": ["Admin"]}
        (self.home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = """
            -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none -master.telemetry=false
            -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.minFreeSpace=0 -filer.localSocket=filer.sock
            -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket=s3.sock
        """
        return [self.program, "server", *options.split(), *(f"{name}={port}" for name, port in self.ports.items())]

    def answers(self):
        return listens(self.ports["-s3.port"])

    def come_up(self):
        self.gateway = Gateway(self.ports["-s3.port"], port=self.port)

    def go_down(self):
        self.gateway.close()

    def listing(self, prefix):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [found["Key"] for page in pages for found in page.get("Contents", [])]

    def uploads(self):
        return self.s3.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])

    def clear(self):
        for upload in self.uploads():
            self.s3.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])
        self.empty("")

    def empty(self, prefix):
        # SeaweedFS has real folders. One that had no marker lingers in listings until it is deleted.
        for page in self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix, Delimiter="/"):
            for folder in page.get("CommonPrefixes", []):
                self.empty(folder["Prefix"])
            for found in page.get("Contents", []):
                self.s3.delete_object(Bucket=self.bucket, Key=found["Key"])
        if prefix:
            self.s3.delete_object(Bucket=self.bucket, Key=prefix)

    def write(self, path, data):
        self.mkdir(path.rpartition("/")[0])
        self.s3.put_object(Bucket=self.bucket, Key=self.keys + path, Body=data)

    def mkdir(self, path):
        for folder in itertools.accumulate(f"{name}/" for name in path.split("/") if name):
            self.s3.put_object(Bucket=self.bucket, Key=self.keys + folder)

    def remove(self, path):
        if self.keys + path in self.listing(self.keys + path):
            self.s3.delete_object(Bucket=self.bucket, Key=self.keys + path)
        else:
            self.empty(f"{self.keys}{path}/")

    def tree(self, private=False):
        found = {}
        for key in self.listing(self.keys):
            *folders, name = key.removeprefix(self.keys).split("/")
            if private or folders[:1] != [PRIVATE]:
                found |= dict.fromkeys(itertools.accumulate(folders, "{}/{}".format))
                with contextlib.suppress(self.s3.exceptions.NoSuchKey):
                    if name:
                        content = self.s3.get_object(Bucket=self.bucket, Key=key)["Body"].read()
                        found[key.removeprefix(self.keys)] = content
        return found


WEBDAV = {"wsgidav": WsgiDAV, "rclone": Rclone, "apache": Apache, "nginx": Nginx, "sabredav": SabreDAV}
SERVERS = {"folder": Folder, **WEBDAV, "s3": SeaweedFS}
# These take several spellings for one name.
FOLDING = {"ignores-case": IgnoringCase, "normalises": Normalising}
# A test runs on those that are not in SERVERS only if it names them.
DIGEST = {"wsgidav-digest": WsgiDAVWithDigest, "apache-digest": ApacheWithDigest}
ALL = {**SERVERS, **FOLDING, **DIGEST, "like-nextcloud": LikeNextcloud}
