"""The plan of `swarmctl restart`: a server at a time, replicas first."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from swarmctl.fleet.plan.agents import plan_agent_waves
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.deciders import note_outage
from swarmctl.fleet.plan.steps import AgentActions, Plan, Rollout, ServerActions


def plan_restart(builder: PlanBuilder, replicas: Collection[str], agents: Collection[str], nonce: str) -> Plan:
    note_outage(builder, replicas)
    for server in builder.survey.servers:
        if names := tuple(name for name in builder.replicas_on(server) if name in replicas):
            for name in names:
                builder.note(server, "restart", name, kind="replica")
            builder.steps.append(
                Rollout("the restart", (builder.wave({server: ServerActions(stop=names, start=names)}),))
            )
        former = builder.launches[server]
        if former and (names := tuple(agent for agent in former.bindings if agent in agents)):
            for name in names:
                builder.note(server, "restart", name, kind="agent")
            bindings = {**former.bindings, **{name: replace(former.bindings[name], restarted=nonce) for name in names}}
            plan_agent_waves(builder, {server: AgentActions(replace(former, bindings=bindings), former, names)})
    return builder.finish()
