from tropism.runs.paths import RelativePaths
from tropism.settings import Settings


def test_a_file_for_each_axis_and_a_variable_of_one_are_found_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    for name in ("x.csv", "kin.mat"):
        (tmp_path / name).touch()
    env_args = {"kinematics": {"x": "x.csv", "y": "kin.mat:S.y"}, "columns": {"time": "t"}}
    monkeypatch.chdir(tmp_path)
    note = RelativePaths.note("CartPole-v1", Settings(env_args=env_args), None)
    monkeypatch.chdir("elsewhere")
    moved = {"x": str(tmp_path / "x.csv"), "y": f"{tmp_path / 'kin.mat'}:S.y"}
    assert note.find({"env_args": env_args}, None) == {"env_args": env_args | {"kinematics": moved}}
