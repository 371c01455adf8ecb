"""The plan of `swarmctl rotate-secret`. After every step, each server accepts what each other dials with."""

from __future__ import annotations

from dataclasses import replace

from swarmctl.fleet.observe.agent_states import reports_in
from swarmctl.fleet.observe.deployment import SECRET_FILE, secret_text
from swarmctl.fleet.plan.agents import plan_agent_waves
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.steps import AgentActions, Plan, Rollout, ServerActions, Wave
from swarmctl.model.errors import InvalidInput
from swarmctl.protocol.wire.handshake import http_token


def plan_rotation(builder: PlanBuilder, secret: str) -> Plan:
    old = builder.secrets
    _roll(builder, "accept", "a new secret", (*old, secret))
    _roll(builder, "use", "the new secret", (secret, *old))
    planned = {}
    for server, former in builder.launches.items():
        if former:
            reports = reports_in(builder.survey.facts[server])
            for agent in reports:
                builder.note(server, "restart", agent, "SWARMCTL_TOKEN changed", kind="agent")
            bindings = {
                agent: replace(binding, token=http_token(secret, agent)) for agent, binding in former.bindings.items()
            }
            healthy = tuple(
                agent for agent, report in reports.items() if report.state == "running" and agent in bindings
            )
            planned[server] = AgentActions(
                replace(former, bindings=bindings), former, healthy, supervised=bool(reports), reversible=bool(healthy)
            )
    plan_agent_waves(builder, planned)
    _roll(builder, "refuse", "the old secret", (secret,))
    return builder.finish()


def replace_exposed_secret(builder: PlanBuilder, secret: str) -> None:
    """While no agent runs. Those that start afterwards get their tokens from the new secret."""
    for name in builder.survey.skipped:
        raise InvalidInput(f"The upgrade has yet to replace the swarm's secret, so {name} can't be skipped.")
    old = builder.secrets
    _roll(builder, "accept", "a new secret", (*old, secret))
    _roll(builder, "use", "the new secret", (secret, *old))
    _roll(builder, "refuse", "the old secret, which agents could read", (secret,))


def _roll(builder: PlanBuilder, action: str, subject: str, secrets: tuple[str, ...]) -> None:
    builder.note(None, action, subject)
    before, back = builder.expected, ServerActions(files={SECRET_FILE: secret_text(builder.secrets)}, reload=True)
    builder.secrets = secrets
    waves = [
        builder.wave({server: builder.actions(server)}, Wave({server: back}, before))
        for server in builder.survey.servers
    ]
    builder.steps.append(Rollout(subject, tuple(waves)))
