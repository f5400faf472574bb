import pytest


@pytest.fixture
def tentacle(tmp_path):
    """Five links of mesh with eight muscles each; the last joint is coupled to the one before."""
    (tmp_path / "meshes").mkdir()
    (tmp_path / "meshes/link.obj").write_text(
        "v 0 0 0\nv .1 0 0\nv 0 .03 0\nv 0 0 .03\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    )
    links = "".join(
        f'<body name="link{k}" pos=".1 0 0"><joint name="j{k}" axis="0 {k % 2} {1 - k % 2}" range="-80 80" '
        'damping=".5" armature=".01"/><geom type="mesh" mesh="link" contype="0"/>'
        for k in range(5)
    )
    muscles = "".join(
        f'<muscle joint="j{k % 5}" gear="{0.01 * (-1) ** k}" force="5" lengthrange="-.015 .015"/>' for k in range(40)
    )
    (tmp_path / "tentacle.xml").write_text(
        '<mujoco><compiler meshdir="meshes"/><asset><mesh file="link.obj"/></asset>'
        f'<worldbody>{links}<site name="tip" pos=".1 0 0"/>{"</body>" * 5}</worldbody>'
        f'<equality><joint joint1="j4" joint2="j3"/></equality><actuator>{muscles}</actuator></mujoco>'
    )
    return tmp_path / "tentacle.xml"
