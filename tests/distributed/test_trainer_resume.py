"""A run that is stopped and resumed goes on as if it had not been."""

import functools
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.regression import network, samples, squared_error, weights
from torch.optim.lr_scheduler import MultiStepLR
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import shardwise as sw


def noisy_loss(model, batch):
    return squared_error(model, batch) * (1 + random.random() + np.random.rand())


def train(folder, steps, *, noisy=False, loader=False, size=19, stop=None, optimizer=torch.optim.AdamW, **options):
    model, rank = network(dropout=0.3 * noisy), dist.get_rank()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank)
    losses = []

    def on_step(result):
        losses.append(result.loss)
        if stop and result.step == 3 and rank == 1:
            os.kill(os.getpid(), stop)

    with sw.Trainer(
        model,
        noisy_loss if noisy else squared_error,
        optimizer=functools.partial(optimizer, lr=0.01),
        lr_schedule=functools.partial(MultiStepLR, milestones=[2, 7]),
        ema_decay=0.5,
        checkpoint_dir=folder,
        **options,
    ) as trainer:
        data = DataLoader(samples(size, rank), 5, shuffle=True) if loader else sw.Batches(samples(size), 5, seed=3)
        try:
            trainer.fit(data, steps=steps, on_step=on_step)
        except SystemExit as ending:
            return ending.code
    return losses, weights(trainer.model), weights(trainer.ema.module)


def saved(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("options", [{"loader": True}, {"optimizer": sw.optim.Muon}])
def test_resume_at_the_same_world_size_is_bit_identical(ranks, tmp_path, options):
    losses, *expected = ranks(2, train, None, 9, noisy=True, **options)[0]
    parts = [ranks(2, train, tmp_path, steps, noisy=True, **options)[0] for steps in (4, 6, 9)]
    assert [loss for part in parts for loss in part[0]] == losses
    assert_close(parts[-1][1:], expected, rtol=0, atol=0)


def test_resume_at_other_world_sizes_skips_and_repeats_no_sample(ranks, tmp_path):
    losses, *expected = ranks(2, train, None, 9)[0]
    parts = [ranks(world_size, train, tmp_path, steps)[0] for world_size, steps in ((2, 3), (1, 6), (3, 9))]
    assert [loss for part in parts for loss in part[0]] == pytest.approx(losses, rel=1e-5)
    assert_close(parts[-1][1:], expected)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_one_rank_makes_all_save_and_exit(ranks, tmp_path, stop):
    assert ranks(2, train, tmp_path, 9, stop=stop) == [128 + stop] * 2
    assert saved(tmp_path) == ["step-3"]


def test_last_checkpoints_are_kept_and_a_damaged_one_is_passed_over(ranks, tmp_path):
    losses = ranks(2, train, tmp_path, 7, save_every=2, keep_last=3)[0][0]
    assert saved(tmp_path) == ["step-4", "step-6", "step-7"]
    for step in (6, 7):
        max((tmp_path / f"step-{step}").glob("*.distcp")).write_bytes(b"damaged")
    assert ranks(2, train, tmp_path, 5, keep_last=1)[0][0] == losses[4:5]
    assert saved(tmp_path) == ["step-5", "step-6", "step-7"]
    assert ranks(2, train, tmp_path, 7, save_every=1)[0][0] == losses[5:]


def refused(error, message, *args, **kwargs):
    with pytest.raises(error, match=message):
        train(*args, **kwargs)


def test_resume_that_would_skip_samples_is_refused(ranks, tmp_path):
    ranks(2, train, tmp_path / "a", 2)
    ranks(2, refused, sw.DataError, "partway through 19 samples.*given 20 samples", tmp_path / "a", 4, size=20)
    ranks(2, train, tmp_path / "b", 2, loader=True)
    ranks(1, refused, sw.DataError, "on 2 rank.*on 1 rank", tmp_path / "b", 4, loader=True)


def test_failed_background_save_is_raised_on_every_rank(ranks, tmp_path):
    (tmp_path / ".step-1.partial").touch()
    ranks(2, refused, sw.CheckpointError, "step-1.partial", tmp_path, 6, save_every=1)


def fit_without_a_way_to_save(folder):
    def odd_schedule(optimizer):
        schedule = MultiStepLR(optimizer, [2])
        schedule.shape = lambda step: step
        return schedule

    for error, message, options in [
        (sw.CheckpointError, "Not a directory", {"checkpoint_dir": folder / "file" / "checkpoints"}),
        (TypeError, "shape", {"checkpoint_dir": folder, "lr_schedule": odd_schedule}),
    ]:
        trainer = sw.Trainer(network(), squared_error, **options)
        with pytest.raises(error, match=message):
            trainer.fit(sw.Batches(samples(8), 4))
        assert trainer.steps_done == 0


def test_run_that_could_not_be_saved_stops_before_its_first_step(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks(2, fit_without_a_way_to_save, tmp_path)


def fit_twice_under_home(home):
    with mock.patch.dict(os.environ, HOME=str(home)):
        return [len(train("~/run", steps, save_every=1, keep_last=1)[0]) for steps in (2, 3)]


def test_folder_under_a_tilde_is_resumed_from_and_pruned(ranks, tmp_path):
    assert ranks(2, fit_twice_under_home, tmp_path)[0] == [2, 1]
    assert saved(tmp_path / "run") == ["step-3"]


def fit_in_a_thread(folder):
    with ThreadPoolExecutor(1) as pool:
        return len(pool.submit(train, folder, 2).result()[0])


def test_fit_saves_outside_the_main_thread(ranks, tmp_path):
    assert ranks(2, fit_in_a_thread, tmp_path) == [2, 2]


def loader_of(kind):
    data, generator = samples(12, dist.get_rank()), torch.Generator().manual_seed(7)
    if kind == "generator":
        return DataLoader(data, 4, shuffle=True, generator=generator)
    if kind == "sampler":
        return DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data, generator=generator), 4, False))
    return DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork")


def losses_in_parts(kind, folder, ends):
    losses = []
    for end in ends:
        if folder or not losses:
            trainer, loader = sw.Trainer(network(), squared_error, checkpoint_dir=folder), loader_of(kind)
        losses += [result.loss for result in trainer.fit(loader, **end)]
    return losses


@pytest.mark.parametrize("kind", ["generator", "sampler", "persistent workers"])
def test_loader_keeps_its_order_wherever_it_draws_it_from(ranks, tmp_path, kind):
    expected = ranks(2, losses_in_parts, kind, None, [{"steps": 8}])[0]
    for folder in (None, tmp_path):
        ends = [{"steps": 1}, {"steps": 4}, {"epochs": 2}, {"steps": 8}]
        assert ranks(2, losses_in_parts, kind, folder, ends)[0] == expected


def resume_with_other_loaders(folder):
    def fit(size, batch_size, steps):
        sw.Trainer(network(), squared_error, checkpoint_dir=folder).fit(
            DataLoader(samples(size), batch_size), steps=steps
        )

    fit(12, 4, steps=1)
    with pytest.raises(sw.DataError, match=r"batches of 4 .*batches of 6 "):
        fit(12, 6, steps=2)
    with pytest.raises(sw.DataError, match=r"from 12 samples.*from 13 samples"):
        fit(12 + dist.get_rank(), 4, steps=2)


def test_loader_that_changed_on_any_rank_is_refused_on_all(ranks, tmp_path):
    ranks(2, resume_with_other_loaders, tmp_path)
