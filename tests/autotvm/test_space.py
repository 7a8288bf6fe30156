import pytest

from topi_ext.autotvm import ConfigEntity, ConfigSpace


@pytest.mark.parametrize(
    ("options", "inner"),
    [
        (dict(), [1, 2, 3, 4, 6, 12]),
        (dict(policy="power2"), [1, 2, 4, 8]),
        (dict(policy="verbose", max_factor=8), [1, 2, 3, 4, 6, 8]),
        (dict(filter=lambda split: split.size[-1] % 3 == 0), [3, 6, 12]),
        (dict(policy="candidate", candidate=[[-1, 5]]), [5]),
    ],
)
def test_split_policies(options, inner):
    cfg = ConfigEntity()
    cfg.define_split("tile", 12, **options)
    space = ConfigSpace(cfg)
    assert [space.get(i)["tile"].size for i in range(len(space))] == [[-1, n] for n in inner]


def test_a_space_holds_every_combination_and_the_first_candidates_are_the_default():
    cfg = ConfigEntity()
    cfg.define_knob("threads", [256, 128, 512])
    cfg.define_knob("order", ["ij", "ji"])
    space = ConfigSpace(cfg)
    assert len({space.get(i) for i in range(len(space))}) == 6
    assert space.default.is_fallback
    assert space.default.values == {"threads": 256, "order": "ij"}
    assert space.snap(ConfigEntity({"threads": 1024, "order": "ji", "gone": 1})).values == {
        "threads": 512,
        "order": "ji",
    }
