import pytest
from pydantic import ValidationError

from certmark_core.graph.graph import INPUT
from certmark_core.robustness.robust_recipes import choose_recipe
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.train_robust import TrainRobust
from support.small_networks import Builder, dense


def spec(**fields):
    return TrainRobust(model="m", dataset="d", **fields)


def wide(side):
    b = Builder(0, (1, side, side))
    x = "%input"
    for _ in range(4):
        x = b.op("relu", b.conv(x, 16, 5, padding=2))
    return b.head(b.op("adaptive_avg_pool2d", x, output_size=[1, 1]))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"recipe": "ibp", "envelope_weight": 1}, "these do: c-per, i-per"),
        ({"recipe": "i-per", "bounds": "crown"}, "takes no `bounds`"),
        ({"recipe": "plain", "ramp": 0}, "takes no `ramp`"),
        ({"input_range": "none"}, "go with `architecture`"),
        ({"epsilon": 0}, "epsilon"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(fields, words):
    with pytest.raises(ValidationError, match=words):
        spec(**fields)


def test_settings_are_cut_to_the_batch_and_the_classes():
    used = choose_recipe(spec(subsample=50, planes=9, ramp=0), dense(0), batch_size=8)

    assert (used.subsample, used.planes, used.ramp) == (8, 3, 0)
    assert (used.attack_steps, used.clean_share) == (None, None)


def test_an_operator_with_no_rule_is_refused_with_the_recipes_that_take_it():
    b = Builder(0, (3,))
    graph = b.head(b.op("maximum", INPUT, b.linear(INPUT, 3)))

    with pytest.raises(InputError, match=r"maximum.*`at` and `plain`") as refusal:
        choose_recipe(spec(recipe="kw"), graph, 8)

    assert refusal.value.code == "unsupported_operator"
    assert choose_recipe(spec(recipe="at"), graph, 8).bounds is None


def test_a_large_model_gets_a_smaller_subsample_or_other_recipes():
    most = choose_recipe(spec(), wide(32), 100).subsample

    assert 1 <= most < 20
    with pytest.raises(InputError, match=f"Lower `subsample` to {most}"):
        choose_recipe(spec(subsample=20), wide(32), 100)
    with pytest.raises(InputError, match="recipes: ibp, crown_ibp, at, plain"):
        choose_recipe(spec(), wide(128), 100)
