"""Estimating a plan's stages in order, each from what is expected of its inputs."""

from dataclasses import replace

from jobs.plan.fingerprints import with_corpus_sources
from jobs.plan.plan import Plan
from pipeline.data.sources import files_of
from pipeline.planning.estimates import Estimate, EstimateContext, Output
from pipeline.planning.storage import stored_bytes
from pipeline.store.ancestry import starting_models
from pipeline.store.inputs import Stored
from stages import kind_of


def estimates(plan: Plan) -> dict[str, Estimate]:
    """Estimate every stage of the plan, by stage name."""
    outputs = {name: Output.of(source) for name, source in plan.external_inputs.items()}
    by_stage: dict[str, Estimate] = {}
    for planned in plan.stages:
        stage = with_corpus_sources(planned.stage, plan.external_inputs)
        inputs = {role: outputs.get(name, Output()) for role, name in stage.inputs.items()}
        mix = plan.source_mixes.get(stage.name)
        context = EstimateContext(
            inputs=inputs,
            files=[] if planned.unreachable_data else files_of(stage.config.sources()),
            shape=stage.config.shape({role: output.shape for role, output in inputs.items()}),
            artifact=Stored(stage.name, planned.artifact) if planned.artifact else None,
            source_mix=mix,
        )
        estimate, output = kind_of(stage).estimate(stage, context)
        if mix:
            estimate = replace(estimate, rows=mix.trained_rows(), epochs=mix.epochs(), sources=mix.describe())
        stored = estimate.stored_bytes or stored_bytes(stage.config, estimate, output)
        by_stage[stage.name] = replace(estimate, stored_bytes=0 if planned.artifact else stored)
        is_published = any(model.is_published for model in starting_models(inputs))
        outputs[stage.name] = replace(output, is_published=is_published)
    return by_stage
