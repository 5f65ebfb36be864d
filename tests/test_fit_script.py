import re
import time

import fit
import processes
import pytest
import torch
from benchmarking.cells import read_cells

from torchkernels.command.config import make_kernel, read_config
from torchkernels.command.datasets import DataError, read_csv

CLEAN = "a,b,y\n1.5,2,3.25\n-2.5,4,1.5\n0.5,7,2.75\n3.5,1,-4.5\n"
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
    "content",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        CLEAN.replace("\n", ",\n"),
        re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
        "c," + CLEAN.strip().replace("\n", "\n7,"),
    ],
)
def test_csv_files_as_people_save_them(content, tmp_path):
    data = read_csv(write(tmp_path, "table.csv", content))
    assert (data.input_names, data.target_name) == (["a", "b"], "y")
    assert data.inputs.tolist() == [[1.5, 2], [-2.5, 4], [0.5, 7], [3.5, 1]]
    assert data.targets.tolist() == [3.25, 1.5, 2.75, -4.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",7,", ",,"), "Line 4 .* column 'b' is empty"),
        (CLEAN.replace(",4,", ",north,"), "Line 3 .* column 'b' holds 'north'"),
        (CLEAN.replace(",4,", ",inf,"), "holds 'inf'"),
        (CLEAN.replace(",4,", ',"4,000",'), "holds '4,000'"),
        (CLEAN.partition("\n")[2], "must give each column its own name"),
        (CLEAN.replace("b", "a"), "must give each column its own name"),
        (CLEAN + "1,2,3,4\n", "line 6"),
        (CLEAN.encode("utf-16"), "data.encoding"),
        ("a,y\n1,2\n2,2\n3,2\n", "target 'y' is constant"),
        ("a,y\n", "0 rows"),
        ("", "Cannot read"),
    ],
)
def test_csv_files_that_cannot_be_used_say_why(content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_csv(write(tmp_path, "table.csv", content))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[training]\nstpes = 3", r"unknown key training\.stpes\. Did you mean steps"),
        ("[trainig]\nsteps = 3", "Did you mean training"),
        ("[training]\nsteps = -1", r"training\.steps"),
        ("[training\n", "Cannot read"),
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
