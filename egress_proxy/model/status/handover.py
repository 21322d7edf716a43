"""Moves a namespace to another ramp by steps, so that DNS never leads a client to one that refuses it.

First the new ramp serves it too. Once that ramp is fit, DNS is changed. The old one goes on for a while.
"""

from collections.abc import Callable, Container

from egress_proxy.model.aliases.alias import Alias
from egress_proxy.model.facts import Facts
from egress_proxy.model.ramps import OTHERS, Placement, Steering, placement_of
from egress_proxy.model.status.steering import points_at

# Seconds that each of the two steps may last. A kubelet takes up to 90 to deliver the snippet, CoreDNS 45 to
# reload it, and caches keep the old answer for 30 each. The first step has an end too, or a tenant could
# stay on the old ramp by granting the new one no Secret.
STEP = 300.0


def placed_apart(facts: Facts) -> set[str]:
    """Each namespace that the policy or the record names, and OTHERS for the rest."""
    return {OTHERS, *facts.policy.namespaces, *facts.steering}


def next_steering(
    facts: Facts,
    now: float,
    running: Container[str],
    is_steered: Callable[[str], bool],
    is_fit: Callable[[str], bool],
) -> Steering:
    """Of a namespace or OTHERS, it asks whether DNS steers any alias, and if its new ramp can serve all.

    `running` are the ramps that have a ready Pod.
    """

    def placed(namespace: str) -> Placement:
        wanted, before = facts.policy.of(namespace).ramp, placement_of(facts.steering, namespace)
        if not before or not (facts.service_of(wanted) and facts.service_of(before.steered)):
            return Placement(wanted)
        others = {ramp: end for ramp, end in before.others.items() if end > now}
        if before.steered == wanted:
            return Placement(wanted, others)
        if not is_steered(namespace):
            return Placement(wanted)
        if wanted not in before.others:
            return Placement(before.steered, others | {wanted: now + STEP})
        if wanted not in running:  # no tenant's doing, so the step starts again for as long as it takes
            return Placement(before.steered, {wanted: now + STEP} | others)
        if wanted in others and not is_fit(namespace):
            return Placement(before.steered, others)
        others.pop(wanted, None)
        return Placement(wanted, others | {before.steered: now + STEP})

    every = {name: placed(name) for name in sorted(placed_apart(facts))}
    return {name: each for name, each in every.items() if name == OTHERS or each != every[OTHERS]}


def ramp_note(facts: Facts, alias: Alias) -> str:
    """For a ready alias, where there are several ramps. The controller sees no Pod, so cannot name any."""
    ramp, steered = facts.ramp_of(alias), facts.steered_to(facts.table.followed(alias).id.namespace)
    notes = [f"its ramp is {ramp}" + f", and it is still moving from {steered}" * (steered != ramp)]
    if points_at(facts, alias) not in (None, ramp):
        notes.append(f"set externalName to {facts.ramps.full_name(ramp, facts.table.domains)}")
    return "; ".join([*notes, "recreate any Pod that got a link to it, or proxy-env, while it had another"])
