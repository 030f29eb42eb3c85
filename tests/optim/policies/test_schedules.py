import math

import pytest
import torch

import asp
from asp.optim.policies.schedules import parse_schedule
from asp.optim.policies.updates import parse_updates


@pytest.mark.parametrize(
    ("update", "steps"),
    [
        (None, list(range(12))),
        ({"freq": 5}, [0, 5, 10]),
        ({"freq": 3, "start": 2, "stop": 8}, [2, 5]),
        ({"freq": 4, "start": None, "stop": None}, [0, 4, 8]),
        ({"steps": [7, 1, 7]}, [1, 7]),
    ],
)
def test_update_steps(update, steps):
    assert [t for t in range(12) if parse_updates(update).any_within(t, t)] == steps


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (0.2, [0.2, 0.2, 0.2]),
        (lambda t: torch.tensor(t / 16), [0, 0.25, 0.5]),
        ([0.1, 0.4], [0.1, 0.4, 0.1]),
        ({"type": "cycling", "values": [0.1, 0.4]}, [0.1, 0.4, 0.1]),
        ({"type": "constant", "value": 1}, [1, 1, 1]),
        ({"type": "linear", "init": 0.5, "slope": -0.05}, [0.5, 0.3, 0.1]),
        ({"type": "exp", "init": 0.2, "gamma": -math.log(2) / 4}, [0.2, 0.6, 0.8]),
        ({"type": "exp", "init": 0.8, "gamma": -math.log(2) / 4, "final": 0}, [0.8, 0.4, 0.2]),
        ({"type": "power", "init": 1, "beta": 0.5}, [1, 1 / 16, 1 / 256]),
        ({"type": "cosine", "init": 0.3, "half_period": 8}, [0.3, 0.15, 0]),
        ({"type": "cosine", "init": 0.3, "half_period": 4, "minimum": 0.1}, [0.3, 0.1, 0.3]),
        ({"type": "cubic", "final": 0.8}, [0, 0.7, 0.8]),
        ({"type": "cubic", "init": 0.1, "final": 0.9, "start": 2, "end": 6}, [0.1, 0.8, 0.9]),
    ],
)
def test_values_at_steps_0_4_and_8(spec, values):
    schedule = parse_schedule("x", spec, parse_updates({"freq": 4, "stop": 9}))
    assert [schedule(t) for t in (0, 4, 8)] == pytest.approx(values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update": {"frequency": 5}}, "'frequency' of update is unknown"),
        ({"update": {"freq": 5, "steps": [1]}}, "conflicts with 'steps'"),
        ({"update": {"freq": 0}}, "'freq' of update takes whole numbers from 1"),
        ({"update": {"start": 5, "stop": 5}}, "holds no step"),
        ({"update": 100}, "update must be"),
        ({"drop_fraction": 1.5}, r"drop_fraction must lie in \[0, 1\], but is 1.5"),
        ({"drop_fraction": [0.1, -0.1]}, "is -0.1 at step 1"),
        ({"drop_fraction": []}, "takes finite numbers"),
        ({"drop_fraction": math.nan}, "drop_fraction must be a number"),
        ({"drop_fraction": {"type": "sine"}}, "unknown type 'sine'"),
        ({"drop_fraction": {"type": "linear", "init": 0, "slop": 1}}, "unknown key 'slop'"),
        ({"drop_fraction": {"type": "linear", "init": 0}}, "lacks the key 'slope'"),
        ({"drop_fraction": {"type": "cosine", "init": 0, "half_period": 0}}, "has no value"),
        (
            {"update": {"stop": 9}, "drop_fraction": {"type": "linear", "init": 0, "slope": 0.2}},
            "at step 6",
        ),
        ({"balance_in_groups": 2, "balance_out_groups": 2}, "exclude each other"),
        ({"balance_out_groups": 0}, "balance_out_groups must be a whole number"),
    ],
)
def test_a_bad_option_raises_when_the_policy_is_made(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        asp.RigL(**{"update": None, **options})
