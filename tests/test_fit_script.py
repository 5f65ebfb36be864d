import re
import time

import fit
import processes
import pytest
import torch
from benchmarking.cells import read_cells

from torchkernels.command.config import make_kernel, read_config

SMALL = """
[data]
source = "synthetic"
train_points = {}
test_points = 200
[training]
steps = {}
checkpoint_seconds = 0
"""
SCRIPT = processes.ROOT / "scripts/fit.py"


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[training]\nstpes = 3", r"unknown key training\.stpes\. Did you mean steps"),
        ("[trainig]\nsteps = 3", "Did you mean training"),
        ("[training]\nsteps = -1", r"training\.steps"),
        ("[training\n", "Cannot read"),
        ("seed = 1\ndtype =\u00a0'float64'", r"line 2.*dtype =\\xa0"),
        ('[data]\nsource = "Terrain"', 'must be "terrain"'),
        ('[kernel]\nname = "MaternKernal"', "Unknown kernel 'MaternKernal'. Did you mean MaternKernel"),
        ("[kernel]\noptions = { mu = 2 }", "unexpected keyword argument 'mu'"),
        ('[kernel]\nname = "SigmoidKernel"', "not positive definite"),
        ('[data]\nsource = "missing.csv"', r"missing\.csv"),
        ("[data]\ntrain_points = 200000", "138,632 rows"),
    ],
)
def test_bad_configs_say_why(config, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        fit.main([str(write(tmp_path, "job.toml", config))])
    assert not (tmp_path / "runs").exists()


def test_shipped_configs_are_valid():
    for path in (processes.ROOT / "configs").glob("*.toml"):
        assert read_cells(path) if path.name.startswith("benchmark") else make_kernel(read_config(path).kernel, 2)


def test_a_users_table_is_fitted_and_the_saved_model_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"site {i};{a:.4f};{100 + 20 * (a / 2).sin():.4f}\n" for i, a in enumerate(10 * torch.rand(200)))
    write(tmp_path, "table.csv", "name;depth;cost $_$\n" + rows)
    fit.main([str(write(tmp_path, "job.toml", '[data]\nsource = "table.csv"\ninputs = ["depth"]'))])
    assert float(re.search(r"RMSE: (\S+)", capsys.readouterr().out)[1]) < 0.2
    assert (tmp_path / "runs/job/fit.png").read_bytes().startswith(b"\x89PNG")
    assert fit.predict_saved(tmp_path / "runs/job/model.pt", torch.tensor([[torch.pi]]))[0].item() == pytest.approx(
        120, abs=0.2
    )


def test_a_killed_run_keeps_the_earlier_model_and_resumes_to_the_same_result(tmp_path):
    config, folder = write(tmp_path, "job.toml", SMALL.format(1600, 25)), tmp_path / "runs/job"
    processes.finish(processes.start(SCRIPT, config, cwd=tmp_path))
    earlier, expected = (folder / "model.pt").read_bytes(), torch.load(folder / "model.pt")["state_dict"]
    process = processes.start(SCRIPT, config, cwd=tmp_path)
    while not (folder / "checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert (folder / "model.pt").read_bytes() == earlier
    assert "Resuming from step" in processes.finish(processes.start(SCRIPT, config, cwd=tmp_path))
    torch.testing.assert_close(torch.load(folder / "model.pt")["state_dict"], expected, rtol=0, atol=0)


def test_a_checkpoint_from_another_run_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/job").mkdir(parents=True)
    torch.save({"identity": "other"}, tmp_path / "runs/job/checkpoint.pt")
    with pytest.raises(SystemExit, match="other data or settings"):
        fit.main([str(write(tmp_path, "job.toml", SMALL.format(50, 1)))])
    assert torch.load(tmp_path / "runs/job/checkpoint.pt") == {"identity": "other"}


def test_torchrun(tmp_path):
    config = write(tmp_path, "job.toml", 'device = "cpu"\n' + SMALL.format(3100, 3))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = processes.finish(processes.start(*launcher, SCRIPT, config, cwd=tmp_path))
    assert output.count("Held-out RMSE") == 1
    assert sorted(path.name for path in (tmp_path / "runs/job").iterdir()) == ["fit.png", "model.pt"]
