"""Everything that an application calls. See docs/capabilities.md."""

from capabilities.actions import Plan, check_drift, disable, enable, plan_disable, plan_enable, retry
from capabilities.catalogue import register_module
from capabilities.errors import (
    AlreadyEnabled,
    CapabilityError,
    InvalidArgument,
    InvalidConfig,
    InvalidModule,
    NotEnabled,
    StalePlan,
    UnknownModule,
)
from capabilities.reading import Listing, ais_enabled, is_enabled, list_modules, module_required

__all__ = [
    "AlreadyEnabled",
    "CapabilityError",
    "InvalidArgument",
    "InvalidConfig",
    "InvalidModule",
    "Listing",
    "NotEnabled",
    "Plan",
    "StalePlan",
    "UnknownModule",
    "ais_enabled",
    "check_drift",
    "disable",
    "enable",
    "is_enabled",
    "list_modules",
    "module_required",
    "plan_disable",
    "plan_enable",
    "register_module",
    "retry",
]
