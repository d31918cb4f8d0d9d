"""What the page offers must be exactly what the service accepts, and must do what its dialog says."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from modelyard.control.service import Service
from modelyard.core.errors import ConflictError, InputError
from modelyard.registry.records import Status
from tests.records import deployed

PROMOTIONS = {"promote": {}, "canary": {"canary": 10}, "shadow": {"cascade": 0.9}}


def test_a_change_is_offered_if_it_is_accepted_and_has_the_result_of_its_preview(yard):
    service, rng, seen = Service(yard, "test"), random.Random(0), Counter()
    ids = [deployed(yard).id for _ in range(3)]

    def roles():
        return service.model_overview(ids[0], 0).alias.roles

    for _ in range(120):
        id, change = rng.choice(ids), rng.choice([*PROMOTIONS, "rollback", "deactivate", "earn"])
        before = service.model_overview(id, 0)
        if change == "earn":  # a shadow takes over as a cascade, or a retired version comes back
            if before.alias.roles and before.alias.roles.shadow:
                yard.aliases.promote(before.alias.roles.shadow, "test", "", 60, threshold=0.5)
            for retired in yard.submissions.find(Status.INACTIVE):
                service.act(retired.id, "redeploy")
                yard.statuses.move(yard.submissions.get(retired.id), Status.DEPLOYED, "test", "")
            continue
        if change == "deactivate":
            promised = change in before.actions or None
            attempt = partial(service.act, id, "deactivate")
        elif change == "rollback":
            if not before.alias.roles:
                continue
            promised, attempt = before.alias.after_rollback, partial(service.rollback, "bot")
        else:
            promised = before.previews.get(change)
            attempt = partial(service.promote, id, **PROMOTIONS[change])
        seen[change, bool(promised)] += 1
        if promised:
            attempt()
            if change != "deactivate":
                assert roles() == (replace(promised, canary_percent=10) if change == "canary" else promised)
        elif change == "promote" and before.alias.roles and before.alias.roles.current == id:
            attempt()
            assert roles() == before.alias.roles
        else:
            with pytest.raises(ConflictError):
                attempt()
    assert len(seen) == 10


@pytest.mark.parametrize("change", [*PROMOTIONS, "rollback"])
def test_a_change_is_refused_if_the_alias_has_moved_since_its_dialog_opened(yard, change):
    service = Service(yard, "test")
    *earlier, canary = (deployed(yard).id for _ in range(3))
    for id in earlier:
        service.promote(id)
    seen = service.promote(canary, canary=10)
    undone = yard.aliases.roll_back("bot", "sensor", "It is proven worse.", 60)
    attempt = (
        partial(service.promote, canary, **PROMOTIONS[change])
        if change in PROMOTIONS
        else partial(service.rollback, "bot")
    )

    with pytest.raises(ConflictError, match="has just changed"):
        attempt(changed_at=seen.changed_at)
    assert yard.aliases.get("bot") == undone
    assert attempt(changed_at=undone.changed_at) != undone


def test_nothing_is_offered_that_needs_a_serving_profile_which_has_left_the_settings(yard):
    service, id = Service(yard, "test"), deployed(yard, serving="gone").id
    assert service.model_overview(id, 0).actions == ["pin", "deactivate"]
    service.act(id, "deactivate")
    assert service.model_overview(id, 0).actions == []
    with pytest.raises(InputError, match="no serving profile 'gone'"):
        service.act(id, "teardown")
