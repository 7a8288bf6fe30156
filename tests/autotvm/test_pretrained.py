import lzma
import statistics

import numpy as np
import pytest
import xgboost

from topi_ext import autotvm, strategy
from topi_ext.autotvm import ConfigEntity, MeasureInput, MeasureResult, record, shipped
from topi_ext.autotvm.cost_model import XGBoostCostModel
from topi_ext.autotvm.features import FeatureExtractor
from topi_ext.autotvm.pretrained import PretrainedModel
from topi_ext.autotvm.transfer import Beam
from topi_ext.cli.logs import task_of
from topi_ext.ops.conv import ConvWorkload
from topi_ext.runtime.target import cuda_target

NAME = "NVIDIA H100 80GB HBM3"
H100 = cuda_target(90, NAME)
UNSEEN = ConvWorkload.create([64, 512, 14, 14], [512, 1, 3, 3], 1, 1, 1, 512, dtype="float16")
RECORDED = ConvWorkload.create([64, 144, 56, 56], [144, 1, 3, 3], 1, 1, 1, 144, dtype="float16")


@pytest.fixture(scope="module")
def searches():
    """A sample of the shipped model's own training data."""
    lines = lzma.decompress((shipped.shipped_folder(NAME) / "trials.xz").read_bytes()).splitlines()
    found = []
    for key, trials in sorted(record.by_workload(map(record.decode, lines)).items())[::8]:
        extractor = FeatureExtractor(task_of(key))
        if times := {inp.config: result.seconds for inp, result in trials if extractor.config_features(inp.config)}:
            found.append((extractor, times))
    return found


def test_a_saved_model_predicts_what_xgboost_does(searches, tmp_path, monkeypatch):
    trained, train = [], xgboost.train
    monkeypatch.setattr(xgboost, "train", lambda *args: trained.append((train(*args), args[1])) or trained[0][0])
    PretrainedModel.train(searches).save(tmp_path / "model")
    rows, ((booster, data),) = [extractor.all_features(c) for extractor, times in searches for c in times], trained
    assert PretrainedModel.load(tmp_path / "model").speeds(rows) == pytest.approx(
        np.exp(booster.predict(data)), rel=2e-3
    )


def test_a_gpus_own_trials_outweigh_borrowed_ones(searches):
    extractor, times = searches[0]
    first, second = list(times)[:2]
    own, borrowed = ([(extractor, {fast: 1.0, slow: 2.0})] * 50 for fast, slow in ((first, second), (second, first)))
    speeds = PretrainedModel.train(own, borrowed).speeds(
        [extractor.all_features(first), extractor.all_features(second)]
    )
    assert speeds == pytest.approx([0.5 ** (1 / 3), 0.5 ** (2 / 3)], rel=0.03)


def test_the_shipped_model_still_fits_the_templates_features(searches):
    """If not, run scripts/train_model.py."""
    model, _ = shipped.shipped_model(H100)
    firsts = [
        list(times.values())[model.speeds(list(map(extractor.all_features, times))).argmax()] / min(times.values())
        for extractor, times in searches
    ]
    assert statistics.geometric_mean(firsts) < 1.08


def test_a_pickle_in_place_of_a_model_is_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "model.npz", **dict.fromkeys(PretrainedModel._fields, np.array([Trap()])))
    with pytest.warns(UserWarning, match="skipped a damaged model"):
        assert shipped._load(tmp_path / "model.npz") is None
    assert not (tmp_path / "ran").exists()


def test_an_unseen_shape_gets_the_models_choice_from_few_configs_and_always_the_same(monkeypatch):
    task, first = strategy.select_implementation(UNSEEN, H100)
    ranked, speeds = [], PretrainedModel.speeds
    monkeypatch.setattr(PretrainedModel, "speeds", lambda self, rows: ranked.append(len(rows)) or speeds(self, rows))
    assert strategy.select_implementation(UNSEEN, H100)[1] == first
    assert len(ranked) <= 5
    assert sum(ranked) < 250
    assert first.reason == f"ranked first by the model of {NAME}"
    model, extractor = shipped.shipped_model(H100)[0], FeatureExtractor(task)
    chosen, default = model.speeds([extractor.all_features(config) for config in (first.config, task.defaults()[0])])
    assert task.is_legal(first.config)
    assert chosen >= default


@pytest.mark.parametrize(("gain", "changes"), [(1.01, 0), (1.02, 4)])
def test_a_look_up_changes_a_knob_only_for_a_clear_gain(gain, changes):
    class ChangesPay:
        def knows(self, config):
            return config.implementation == "conv_direct.cuda"

        def speeds(self, rows):
            return [gain ** row["changed_knobs"] for row in rows]

    task = strategy.create_task(UNSEEN, H100)
    assert FeatureExtractor(task).all_features(Beam(task, ChangesPay(), ()).best)["changed_knobs"] == changes


def test_the_model_does_not_overrule_an_implementation_that_it_never_saw(monkeypatch):
    model, _ = shipped.shipped_model(H100)
    others = [name for name in model.implementations if not name.startswith("conv_general")]
    monkeypatch.setattr(shipped, "_load", lambda path: model._replace(implementations=others))
    near = ConvWorkload.create([64, 512, 7, 7], [512, 1, 3, 3], 1, 1, 1, 512, dtype="float16")
    config = ConfigEntity({"threads": 64}, "conv_general.cuda")
    trials = [(MeasureInput(NAME, near.to_json(), config), MeasureResult.now([1.0]))]
    far = ConvWorkload.create([64, 512, 2, 2], [512, 1, 3, 3], 1, 1, 1, 512, dtype="float16")
    with autotvm.apply_history_best(trials):
        assert strategy.select_implementation(far, H100)[1].config == config


def test_the_shipped_model_ranks_a_search_before_its_first_trial(searches):
    extractor, times = searches[0]
    warm, cold = (XGBoostCostModel(start).predict(extractor, list(times)) for start in (True, False))
    assert np.corrcoef(warm, 1 / np.array(list(times.values())))[0, 1] > 0.8
    assert len(set(cold)) == 1


@pytest.mark.parametrize("target", [cuda_target(86, "NVIDIA A10"), cuda_target(120), cuda_target(90, "H100 PCIe")])
def test_an_unknown_gpu_takes_the_nearest_architectures_legal_configs_and_says_so(target):
    for workload in (RECORDED, UNSEEN):
        task, (config, reason) = strategy.select_implementation(workload, target)
        assert f", the nearest architecture to {task.device}" in reason
        assert task.is_legal(config)


def test_the_nearest_gpu_is_found_by_capability_before_its_figures(monkeypatch):
    figures = shipped._figures() | {"NVIDIA A100": dict(capability=80, multiprocessors=108, gigabytes_per_second=2039)}
    monkeypatch.setattr(shipped, "_figures", lambda: figures)
    targets = [cuda_target(86, "NVIDIA H200"), cuda_target(90, "NVIDIA H200"), cuda_target(90, "NVIDIA A100")]
    assert [shipped.nearest_devices(target)[0] for target in targets] == ["NVIDIA A100", "NVIDIA H200", NAME]


def test_every_shipped_folder_is_listed_with_its_capability():
    folders = {path for path in shipped.shipped_folder(NAME).parent.iterdir() if path.is_dir()}
    assert folders == set(map(shipped.shipped_folder, shipped.shipped_devices()))
