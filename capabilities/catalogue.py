"""The modules that this installation serves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from capabilities import values
from capabilities.errors import InvalidConfig, InvalidModule, UnknownModule
from outbox.core.english import gettext_noop
from outbox.core.schema import setting_name

MAX_SLUG_LENGTH = 64
MAX_VERSION_LENGTH = 16

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}


def _object(*required: str, **members: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": members, "additionalProperties": False}


def _matching(pattern: str, length: int) -> dict[str, Any]:
    # In Python, `$` also matches before a trailing newline, so newlines are excluded separately.
    return _TEXT | {"pattern": f"^{pattern}$", "maxLength": length, "not": _TEXT | {"pattern": "\n"}}


MANIFEST = _object(
    "capability",
    "version",
    "specs",
    capability=_matching("[a-z0-9][a-z0-9-]*", MAX_SLUG_LENGTH),
    version=_matching(r"[0-9]+\.[0-9]+", MAX_VERSION_LENGTH),
    specs=_TEXTS | {"minItems": 1},
    title=_TEXT,
    description=_TEXT | {"maxLength": 1024},
    vocabulary=_object("actions", actions=_TEXTS | {"minItems": 1}, resourcePattern=_TEXT),
    roles={"type": "object", "additionalProperties": _TEXTS},
    lifecycleHooks=_TEXTS,
    consentClass={"type": "object", "additionalProperties": {"enum": ["normal", "elevated", "destructive"]}},
    externalAdapters={"type": "array", "items": _object("kind", "ref", kind=_TEXT, ref=_TEXT)},
    configSchema=_TEXT,
    ext={"type": "object"},
)

GIT_TRUST = {
    "capability": "git-trust",
    "version": "0.1",
    "title": gettext_noop("Git Commit Trust"),
    "description": gettext_noop(
        "Grant and revoke members' right to sign commits, for CI to check against the registry."
    ),
    "specs": ["git-trust/*"],
    "vocabulary": {"actions": ["git.commit.sign"], "resourcePattern": "<org>[/<repo>]"},
    "roles": {"grant": ["operator"], "view": ["member"]},
    "externalAdapters": [{"kind": "github-action", "ref": "OpenVTC/openvtc/.github/actions/verify-trust"}],
}


@dataclass(frozen=True, kw_only=True)
class Module:
    manifest: Mapping[str, Any]
    config_schema: Mapping[str, Any]
    needs_authority: bool

    def __str__(self) -> str:
        return f"{self.slug}@{self.version}"

    @property
    def slug(self) -> str:
        return str(self.manifest["capability"])

    @property
    def version(self) -> str:
        return str(self.manifest["version"])

    @property
    def title(self) -> str:
        return str(self.manifest.get("title") or self.slug)

    def clean_config(self, config: object, *, did: str) -> dict[str, Any]:
        """The config as it is stored and sent, with `did` as its authority where it needs one."""
        try:
            if not isinstance(config, Mapping | None):
                raise ValueError(gettext_noop("{subject} must be an object, not {type}.", type=type(config).__name__))
            settings: dict[str, Any] = values.plain(config or {})
            # A setting that the schema does not name is refused, unless the schema says otherwise.
            schema: dict[str, Any] = {"unevaluatedProperties": False, **self.config_schema}
            if self.needs_authority:
                _check_authority(settings.pop("authority", did), did)
                schema["required"] = [name for name in schema.get("required", ()) if name != "authority"]
            _check(settings, schema)
        except ValueError as error:
            raise InvalidConfig(gettext_noop("The config of {module}", module=self) + f" {error}.") from None
        except Unresolvable as error:
            # The reference is under an unknown keyword, which `register_module` does not check.
            raise InvalidModule(f"The config schema of {self} refers to {error.ref!r}, which it lacks.") from None
        return settings | ({"authority": did} if self.needs_authority else {})


def _check_authority(authority: object, did: str) -> None:
    if not did:
        raise ValueError(
            gettext_noop(
                "{subject} needs our own DID as its authority: set 'DID' or 'SIGNING_KEY' in {setting}.",
                setting=setting_name("CAPABILITIES"),
            )
        )
    if not isinstance(authority, str) or authority.strip() != did:
        raise ValueError(
            gettext_noop(
                "{subject} has the authority {authority}, and only our own DID, {did}, can be that.",
                authority=f"{authority!r:.200}",
                did=did,
            )
        )


def _check(value: object, schema: Mapping[str, Any]) -> None:
    # An empty `Registry` stops the validator from fetching references over the network.
    if error := best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value)):
        where = f" at {'.'.join(map(str, error.absolute_path))!r}" if error.absolute_path else ""
        problem = error.message.replace("Unevaluated properties", "Unknown settings")
        raise ValueError(f"is invalid{where}: {problem[:300]}")


def _check_references(schema: Any, resolver: Any) -> None:
    """Reject broken references now. Validation finds one only when a config uses it."""
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(schema.contents, dict) and keyword in schema.contents:
            try:
                resolver.lookup(schema.contents[keyword])
            except Unresolvable:
                raise ValueError(f"refers to {schema.contents[keyword]!r:.200}, which it lacks") from None
    for part in schema.subresources():
        _check_references(part, resolver.in_subresource(part))


# By slug and version.
modules: dict[tuple[str, str], Module] = {}


def register_module(
    manifest: Mapping[str, Any], *, config_schema: Mapping[str, Any] | None = None, needs_authority: bool = False
) -> Module:
    """Add a module to the catalogue. Call it in `AppConfig.ready()`, so that an invalid one fails at start-up."""
    name = f" of {manifest['capability']!r:.80}" if isinstance(manifest, Mapping) and "capability" in manifest else ""
    try:
        manifest = values.plain(manifest)
        _check(manifest, MANIFEST)
    except ValueError as error:
        raise InvalidModule(f"The manifest{name} {error}.") from None
    try:
        if not isinstance(config_schema, Mapping | None):
            raise ValueError(
                gettext_noop("{subject} must be an object, not {type}.", type=type(config_schema).__name__)
            )
        schema = values.plain(config_schema or {})
        if schema:
            Draft202012Validator.check_schema(schema)
            root = DRAFT202012.create_resource(schema)
            _check_references(root, Registry().resolver_with_root(root))
    except ValueError as error:
        raise InvalidModule(f"The config schema{name} {error}.") from None
    except SchemaError as error:
        raise InvalidModule(f"The config schema{name} is not a JSON Schema: {error.message[:300]}.") from None
    module = Module(manifest=manifest, config_schema=schema, needs_authority=bool(needs_authority))
    if modules.setdefault((module.slug, module.version), module) != module:
        raise InvalidModule(f"{module} is already in the catalogue, with another manifest or schema.")
    return module


def served(slug: object = None) -> list[Module]:
    """Every module, or every version of one, by slug and then oldest first."""
    found = [module for module in modules.values() if slug is None or module.slug == slug]
    return sorted(found, key=lambda module: (module.slug, *map(int, module.version.split("."))))


def unknown(name: str) -> UnknownModule:
    text = gettext_noop("There is no module {name}. These are served: {served}.")
    return UnknownModule(text.format(name=f"{name!r:.100}", served=", ".join(map(str, served()))))


def find(slug: object, version: object) -> Module:
    if isinstance(slug, str) and isinstance(version, str) and (slug, version) in modules:
        return modules[slug, version]
    raise unknown(f"{slug}@{version}" if isinstance(version, str) else f"{slug} (its version must be text)")
