"""The plan versions that states name, and the rules that each stands for."""

from jaxdata.rules import NEWEST, Rules

PLAN_VERSION = 3
"""A release that changes what a config and a dataset give has a new version, and lists the last one's rules here."""

FIRST_PAGED_FORMAT = 3
"""A run of an earlier release takes today's rules at the change that moves it onto a dataset of this format."""

_RELEASED = {
    1: Rules(()),
    2: Rules(("duration_of_layout", "named_references_filtered", "narrow_floats_match", "references_leave_blocks")),
}


def rules_of(plan_version: int) -> Rules:
    return NEWEST if plan_version == PLAN_VERSION else _RELEASED[plan_version]
