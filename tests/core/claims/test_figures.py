import numpy as np
import pytest
from scipy.stats import beta, binom, norm

from certmark_core.claims.watermark.figures import (
    control_counts,
    deterministic,
    figures,
    next_look,
    smoothed,
)
from certmark_core.noise.gaussian import Gaussian
from certmark_core.statistics import Counts
from support.watermarks import counts_of, spec, subject

NOISE = Gaussian(1.0, 2, 100)


def judged(counts, about=None, control=None, **fields):
    request = spec(**{"method": "randomized_smoothing", "samples": counts.draws} | fields)
    about = about or subject()
    return figures(request, about, smoothed(request, about, NOISE, counts), control, is_proof=True)


def rotating(draws, triggers, hitting):
    """Exactly `hitting` triggers hit in every draw, but never the same ones for long."""
    return (np.arange(triggers) + np.arange(draws)[:, None]) % triggers < hitting


def test_alpha_is_shared_between_every_trigger_and_ownership():
    found = judged(Counts.perfect(64, 1000))
    assert found.median_radius == pytest.approx(norm.ppf((0.001 / 65) ** (1 / 1000)))


def test_the_ownership_radius_comes_from_the_histogram():
    found = judged(counts_of(rotating(640, 64, 30)))
    assert found.median_radius == 0
    assert found.ownership_radius == pytest.approx(norm.ppf((0.001 / 65) ** (1 / 640)))


def test_the_ownership_radius_can_be_zero_though_every_trigger_is_certified():
    # In 45% of the draws all hit. In the rest 24 do, which is short of the 27 needed.
    hit = rotating(6400, 64, 24)
    hit[:2880] = True
    found = judged(counts_of(hit))
    assert min(trigger.radius for trigger in found.triggers) > 0.2
    assert found.ownership_radius == 0


def test_certified_watermarks_bounds_the_count_and_no_single_trigger():
    hit = rotating(1000, 64, 16)
    hit[:800] = rotating(800, 64, 48)
    step = norm.ppf(beta.ppf(0.001 / 65, 800, 201))
    found = judged(counts_of(hit), method="certified_watermarks", radii=(step - 1e-6, step + 1e-6))
    assert [point.accuracy for point in found.curve] == [0.75, 0.25]
    assert {(trigger.radius, trigger.p_lower) for trigger in found.triggers} == {(None, None)}


def test_a_radius_equal_to_the_required_one_is_not_enough():
    def verdict(**require):
        request = spec(method="interval", require=require)
        radii = deterministic(request, subject(), np.repeat([0.5, 0.25], 32))
        return figures(request, subject(), radii, None, is_proof=True).verdict

    assert verdict(accuracy=0.5, radius=0.499) == "pass"
    assert verdict(accuracy=0.5, radius=0.5) == "fail"
    assert verdict(accuracy=0.51, radius=0.3) == "fail"
    assert verdict(accuracy=0.5, radius=0.3, ownership_radius=0.5) == "fail"
    # The unit of a relative radius is 0.2·√100.
    assert verdict(accuracy=0.5, relative_radius=0.249) == "pass"
    assert verdict(accuracy=0.5, relative_radius=0.251) == "fail"


@pytest.mark.parametrize(("landed", "verdict"), [(None, "fail"), (24, "pass"), (25, "fail")])
def test_one_label_cannot_pass_unless_a_control_clears_it(landed, verdict):
    control = None if landed is None else control_counts(landed, 100)
    about, require = subject(commonest_label_share=1), {"accuracy": 0.9, "radius": 0.1}
    assert judged(Counts.perfect(64, 1000), about, control, require=require).verdict == verdict


@pytest.mark.parametrize(("hitting", "verdict"), [(30, "fail"), (31, "pass")])
def test_a_control_clears_only_the_commonest_label(hitting, verdict):
    """Of 64 triggers, 34 have one label. Always answering with another could hit the other 30."""
    counts = counts_of(np.tile(np.arange(64) < hitting, (1000, 1)))
    about, require = subject(commonest_label_share=34 / 64), {"accuracy": 0.4, "radius": 0.1}
    assert judged(counts, about, control_counts(0, 100), require=require).verdict == verdict


def by_intervals(radius, require, **about):
    request, about = spec(method="interval", require=require), subject(**about)
    return figures(request, about, deterministic(request, about, radius), None, is_proof=True)


@pytest.mark.parametrize("require", [{"accuracy": 0.9, "radius": 0.01}, {"ownership_radius": 0.01}])
@pytest.mark.parametrize(
    ("radii", "verdict"),
    [([1e-3] * 5, "fail"), ([1, 0, 0, 0, 0], "fail"), ([1] * 5, "pass")],
)
def test_a_constant_answer_cannot_pass_with_a_few_more_triggers(require, radii, verdict):
    """95 triggers have one label and a large radius. `radii` are those of the other five."""
    radius = np.array([1.0] * 95 + radii)
    about = {"commonest_label_share": 0.95, "trigger_accuracy": (radius > 0).mean()}
    assert by_intervals(radius, require, **about).verdict == verdict


def test_an_easy_part_of_a_requirement_does_not_clear_the_other():
    """Half of the triggers share a label, and only so many reach the larger radius."""
    radius, require = np.repeat([1, 1e-3], 32), {"accuracy": 0.5, "radius": 0.1}
    for more in ({}, {"ownership_radius": 1e-6}):
        assert by_intervals(radius, require | more, commonest_label_share=0.5).verdict == "fail"


@pytest.mark.parametrize(("price", "verdict"), [(None, "pass"), (5, "pass"), (15, "fail")])
def test_guessing_gets_a_try_for_each_reading_that_is_unpaid(price, verdict):
    assert 1e-15 < binom.sf(29, 64, 0.1) < 1e-10
    about = {"labels": "committed", "trigger_accuracy": 30 / 64, "log10_reading_price": price}
    found = by_intervals(1.0 * (np.arange(64) < 30), {"accuracy": 0.4, "radius": 0.1}, **about)
    assert found.verdict == verdict


def test_guessing_passes_no_more_than_once_in_a_thousand():
    """Of 160 triggers in two classes, whatever share of them the model gets right."""
    about = {"classes": 2, "labels": "committed", "commonest_label_share": 0.5}
    require, passing = {"accuracy": 0.5, "radius": 0.01}, []
    for k in range(161):
        found = by_intervals(1.0 * (np.arange(160) < k), require, trigger_accuracy=k / 160, **about)
        passing += [k] * (found.verdict == "pass")
    assert binom.pmf(passing, 160, 0.5).sum() <= 1e-3
    assert passing == list(range(int(binom.isf(1e-3, 160, 0.5)) + 1, 161))


def test_one_label_cannot_pass_on_the_ownership_radius_alone():
    """Noise sends under half of all inputs to the triggers' one class: no trigger is certified."""
    about, require = subject(commonest_label_share=1), {"ownership_radius": 0.1}
    found = judged(counts_of(rotating(640, 64, 30)), about, require=require)
    assert found.curve[0].accuracy == 0 < found.ownership_radius
    assert (found.collapsed, found.verdict) == (True, "fail")


def stopped(request, hit):
    counts = Counts.perfect(hit.shape[1], 0)
    while look := next_look(request, subject(commonest_label_share=0), NOISE, counts):
        counts = counts_of(hit[:look])
    return counts


def test_stopping_early_passes_a_false_requirement_no_more_often_than_alpha():
    require, p, jobs = {"accuracy": 1, "radius": 0.5}, norm.cdf(0.5) - 1e-9, 2000
    request = spec(method="randomized_smoothing", alpha=0.2, require=require)
    rng, about, passes = np.random.default_rng(0), subject(commonest_label_share=0), 0
    for _ in range(jobs):
        radii = smoothed(request, about, NOISE, stopped(request, rng.random((1000, 1)) < p))
        passes += radii.levels[0] > 0.5
    # One trigger's event gets half of alpha. Unpaid looks would pass about a quarter.
    assert 0 < passes <= binom.ppf(0.999, jobs, 0.1)


def test_a_job_stops_at_the_first_look_that_settles_it():
    request = spec(method="randomized_smoothing", require={"accuracy": 1, "radius": 1.5})
    # Φ⁻¹((0.001 / 65 / 5)^(1/n)) is 1.30 at n = 125 and 1.65 at n = 250.
    assert stopped(request, np.ones((1000, 64), bool)).draws == 250
    assert stopped(request, np.zeros((1000, 64), bool)).draws == 62
