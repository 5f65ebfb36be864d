"""`torchkernels fit` and `torchkernels predict`, and the files that they keep."""

import csv
import datetime
import gzip
import io
import math
import shutil
import sys

import filelock
import numpy as np
import processes
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from torchkernels.__main__ import main
from torchkernels.command.prediction import predict_saved

# A job, and the model and the checkpoint at step 20 of 50 that release 0.1.0 saved for it, with what it predicted.
RELEASED = processes.ROOT / "tests/format_1"
POINTS = torch.tensor([[1.0, 100], [5, -300], [9, 800]])
MEANS, DEVIATIONS = [110.7996998, 110.3858442, 85.0008903], [1.0963913, 0.7146642, 0.7498253]
QUICK = '[data]\nsource = "table.csv"\n[training]\nsteps = 2\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")

    return write


def table(phase=0):
    return "a,y\n" + "".join(f"{i},{math.sin(i / 3 + phase)}\n" for i in range(20))


def predict(capsys, text, model=RELEASED, separator=","):
    with open("new.csv", "w", encoding="utf-8") as file:
        file.write(text)
    capsys.readouterr()
    main(["predict", str(model), "new.csv"])
    return list(csv.reader(io.StringIO(capsys.readouterr().out), delimiter=separator))


def test_a_released_model_predicts_what_it_did_and_what_scikit_learn_does():
    mean, deviation = predict_saved(RELEASED / "model.pt", POINTS)
    assert (mean.tolist(), deviation.tolist()) == (pytest.approx(MEANS, 1e-5), pytest.approx(DEVIATIONS, 1e-3))

    stored = torch.load(RELEASED / "model.pt")
    raw = {name.rpartition(".")[2]: value.double().squeeze() for name, value in stored["state_dict"].items()}
    scale, lengths, noise = (
        raw[f"raw_{name}"].exp().log1p().numpy() for name in ("outputscale", "lengthscale", "noise")
    )
    kernel = float(scale) * kernels.Matern(lengths, nu=2.5) + kernels.WhiteKernel(float(noise) + 1e-4)
    centre, spread, constant = stored["centre"].numpy(), stored["spread"].numpy(), raw["raw_constant"].item()
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(stored["x"].double(), stored["y"].double() - constant)
    expected = peer.predict((POINTS.numpy() - centre[:2]) / spread[:2], return_std=True)
    np.testing.assert_allclose(mean, (expected[0] + constant) * spread[2] + centre[2], 1e-5)
    np.testing.assert_allclose(deviation, expected[1] * spread[2], 1e-3)


def test_a_released_checkpoint_ends_where_its_run_did_though_its_config_gives_no_steps(tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path / "runs/job")
    main(["fit", str(RELEASED / "job.toml")])
    assert "Resuming from step 20." in capsys.readouterr().out
    new, old = (torch.load(place / "model.pt") for place in (tmp_path / "runs/job", RELEASED))
    for key in ("format", "centre", "spread", "x", "y", "state_dict"):
        torch.testing.assert_close(new[key], old[key], rtol=0, atol=1e-3 if key == "state_dict" else 1e-12)
    assert "job" in new


@pytest.mark.parametrize("name", ["model.pt", "checkpoint.pt"])
@pytest.mark.parametrize("message", ["is in format 2, and this release reads format 1", "is damaged"])
def test_files_of_another_format_or_cut_short_are_refused_and_kept(name, message, tmp_path):
    path = tmp_path / name
    torch.save(torch.load(RELEASED / name) | {"format": 2}, path)
    path.write_bytes(before := path.read_bytes()[: 3000 if "damaged" in message else None])
    for arguments in (["fit", str(RELEASED / "job.toml"), "--output", "."], ["predict", name, "new.csv"]):
        with pytest.raises(SystemExit, match=message):
            main(arguments)
    assert path.read_bytes() == before


@pytest.mark.parametrize("shape", [(3, 1), (2,), (3, 3)])
def test_predict_saved_needs_each_input(shape):
    with pytest.raises(ValueError, match=r"takes 2 input columns \(depth, load\)"):
        predict_saved(RELEASED / "model.pt", torch.ones(shape))


@pytest.mark.parametrize("job", ["config.toml", "table.csv"])
def test_no_job_replaces_anothers_model_but_each_replaces_its_own(job, folder, tmp_path):
    for phase, name in enumerate(["houses", "weather"]):
        folder(f"{name}/table.csv", table(phase))
        folder(f"{name}/config.toml", QUICK)
    main(["fit", f"houses/{job}"])
    model = tmp_path / "runs" / job.partition(".")[0] / "model.pt"
    before = model.read_bytes()
    for other in ([f"weather/{job}"], [f"houses/{job}", "--target", "a"]):
        with pytest.raises(SystemExit, match=rf"another job: 'y', from houses.{job}.* --output"):
            main(["fit", *other])
    assert model.read_bytes() == before

    folder("houses/table.csv", table(2))
    main(["fit", str(tmp_path / "houses" / job)])
    assert model.read_bytes() != before


def test_a_released_model_is_not_replaced_by_other_data_of_the_same_name(folder, tmp_path):
    folder("table.csv", (RELEASED / "table.csv").read_text().replace("1", "2"))
    shutil.copy(RELEASED / "model.pt", tmp_path)
    with pytest.raises(SystemExit, match="another job"):
        main(["fit", "table.csv", "--output", "."])


def test_two_runs_do_not_share_a_folder(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(SystemExit, match="Another run is writing"):
        main(["fit", str(RELEASED / "job.toml"), "--output", "."])


def test_predict_matches_columns_by_name_and_passes_the_rest_through_as_text(capsys):
    notes = ["=1+1", " @SUM(A1)", '-2+3, "so"\nit goes']
    text = io.StringIO()
    csv.writer(text).writerows([["LOAD", "+note", "price_mean", "depth"]])
    csv.writer(text).writerows([b, note, "-007.50", a] for (a, b), note in zip(POINTS.tolist(), notes, strict=True))
    header, *rows = predict(capsys, text.getvalue())
    assert header == ["LOAD", "'+note", "price_mean", "depth", "price_mean_2", "price_std_2"]
    assert [row[1:3] for row in rows] == [["'" + note.strip(), "-007.50"] for note in notes]
    assert [float(row[4]) for row in rows] == pytest.approx(MEANS, 1e-5)
    assert [float(row[5]) for row in rows] == pytest.approx(DEVIATIONS, 1e-3)


def test_predict_answers_in_the_tables_own_dialect_and_leaves_totals_blank(capsys):
    text = "\ufeffOrt;depth;load\nKöln;1,0;100\nUlm;5;-300\nKiel;9;800\nSumme;15;600\n"
    header, *rows, total = predict(capsys, text, separator=";")
    assert (header[0], rows[0][:3], total) == ("\ufeffOrt", ["Köln", "1,0", "100"], ["Summe", "15", "600", "", ""])
    assert [float(row[3].replace(".", "!").replace(",", ".")) for row in rows] == pytest.approx(MEANS, 1e-5)
    assert predict(capsys, "depth,load\n") == [["depth", "load", "price_mean", "price_std"]]


def test_predict_writes_a_file_but_not_over_what_it_reads(folder, tmp_path):
    folder("new.csv", "depth,load\n1,100\n")
    shutil.copy(RELEASED / "model.pt", tmp_path)
    for taken in ("new.csv", "model.pt", "runs/other/model.pt"):
        with pytest.raises(SystemExit, match="other than a model and the table"):
            main(["predict", "model.pt", "new.csv", "--output", taken])
    main(["predict", "model.pt", "new.csv", "--output", "out/new.csv.gz"])
    written = gzip.decompress((tmp_path / "out/new.csv.gz").read_bytes()).decode()
    assert float(written.split()[1].split(",")[2]) == pytest.approx(MEANS[0], 1e-5)


def test_a_table_with_dates_needs_no_config(folder, capsys):
    start = datetime.date(2024, 1, 1)
    rows = [f"S{day},{start + datetime.timedelta(day)},{math.sin(day / 20)}\n" for day in range(0, 200, 4)]
    folder("Sales.2024.CSV", "shop,day,y\n" + "".join(rows))
    main(["fit", "Sales.2024.CSV"])
    assert "Left out: column 'shop'" in capsys.readouterr().out
    assert float(predict(capsys, "day\n2024-02-01\n", "runs/Sales.2024")[1][1]) == pytest.approx(math.sin(1.55), 0.02)
    for text, message in [("day\n45323\n", "holds numbers, but .* ISO dates"), ("when\n2024-02-01\n", "no column")]:
        with pytest.raises(SystemExit, match=message):
            predict(capsys, text, "runs/Sales.2024")


def test_the_units_of_a_table_do_not_matter(folder, capsys):
    folder("table.csv", "a,y\n" + "".join(f"{i}e200,{math.sin(i / 3):.4f}e-200\n" for i in range(20)))
    main(["fit", "table.csv"])
    assert float(predict(capsys, "a\n4.5e200\n", "runs/table")[1][1]) * 1e200 == pytest.approx(math.sin(1.5), 0.02)
    with pytest.raises(SystemExit, match=r"Line 3 .* overflows"):
        predict(capsys, "a\n1e200\n1e300\n", "runs/table")


def test_a_model_with_an_infinite_option_opens_also_as_it_was_released(folder):
    folder("table.csv", table())
    folder("job.toml", '[data]\nsource = "table.csv"\n[kernel]\noptions = { nu = inf }')
    main(["fit", "job.toml", "--output", "."])
    stored = torch.load("model.pt")
    assert stored["config"]["kernel"]["options"] == {"nu": math.inf}
    stored["config"]["kernel"]["options"]["nu"] = None
    torch.save(stored, "released.pt")
    for name in ("model.pt", "released.pt"):
        assert predict_saved(name, torch.tensor([4.5]))[0].item() == pytest.approx(math.sin(1.5), 0.02)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(SystemExit, match="`command` extra, of which pydantic"):
        main(["fit"])


def test_importing_the_package_needs_nothing_of_the_extra():
    processes.run("""
        import sys, torchkernels.__main__
        assert not {"matplotlib", "pandas", "pydantic"} & sys.modules.keys()
    """)
