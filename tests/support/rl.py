"""Recipes with one on-policy stage, called `rl`."""

from tests.support.small import recipe_of


def rl_recipes(folder, grpo=None, **defaults):
    """Return a function that builds them. By default the stage trains `small/sft` on the folder's `tasks.jsonl`.

    `grpo` has the defaults for that kind alone. `distill` gets a teacher in place of the reward.
    """

    def recipe(kind="grpo", *overrides, **keys):
        stage = {"kind": kind, "from": "small/sft", "data": "tasks.jsonl"} | defaults
        if kind == "grpo":
            stage |= {"group_size": 2} | (grpo or {})
        if kind == "distill":
            stage.pop("reward", None)
            stage["teacher"] = "small/ppo"
        return recipe_of(folder, *overrides, rl=stage | keys)

    return recipe
