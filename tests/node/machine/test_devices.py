import os
import subprocess
import sys

import psutil
import pytest

from aliquot._node.machine import gpu_drivers
from aliquot._node.machine.devices import Device, DeviceMonitor, detect_devices, device_environment
from aliquot._node.machine.gpu_drivers import Card, amd_cards, short_model
from tests.fake_nvml import GIB, FakeNvml, child_environment, gpu, gpus, mig

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def install(monkeypatch):
    """Hide this machine's own GPUs, and let a test put in NVIDIA cards."""

    def install(cards, init_error=None):
        monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(cards, init_error))
        return cards

    install([], FakeNvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(gpu_drivers, "amd_cards", lambda: None)
    return install


@pytest.fixture
def four_amd_cards(monkeypatch):
    monkeypatch.setattr(
        gpu_drivers, "amd_cards", lambda: [Card(f"GPU-a{n}", "MI300X", GIB) for n in range(4)]
    )


def ids(inventory):
    return [device.id for device in inventory.devices]


def test_a_machine_without_gpus_gives_logical_ones_without_a_warning():
    inventory = detect_devices(2, {})

    assert detect_devices(None, {}).devices == ()
    assert inventory.devices == (Device("0", None, None, None), Device("1", None, None, None))
    assert (inventory.from_list, inventory.env, inventory.warnings) == (False, {}, ())


def test_devices_that_nvml_numbered_make_cuda_number_them_alike(install):
    cards = install(gpus(2))
    inventory = detect_devices(None, {})

    assert inventory.devices[1] == Device("1", cards[1]["uuid"], "H100", 80 * GIB)
    assert device_environment(inventory, [1]) == {CUDA: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_more_gpus_than_the_machine_has_are_logical_with_a_warning(install):
    install(gpus(1))
    inventory = detect_devices(3, {})

    assert [device.model for device in inventory.devices] == ["H100", None, None]
    assert "The other 2 are logical" in inventory.warnings[0]


def test_a_lists_ids_reach_workers_in_its_order_and_under_its_numbering(install):
    cards = install(gpus(8))
    inventory = detect_devices(None, {CUDA: "7,4,6"})

    assert inventory.from_list
    assert inventory.devices[0].uuid == cards[7]["uuid"]
    assert device_environment(inventory, [0, 2]) == {CUDA: "7,6"}
    assert device_environment(inventory, []) == {CUDA: ""}
    assert ids(detect_devices(2, {CUDA: "7,4,6"})) == ["7", "4"]


@pytest.mark.parametrize(
    ("value", "expected", "warns"),
    [
        (" 0, 2 ", ["0", "2"], False),
        ("0,1,", ["0", "1"], False),
        ("0,1\r", ["0", "1"], False),
        ("01", ["1"], False),
        ("", [], False),
        ("-1", [], False),
        ("NoDevFiles", [], False),
        ("GPU-8932f937,MIG-GPU-8932f937-d72c/1/0", ["GPU-8932f937", "MIG-GPU-8932f937-d72c/1/0"], False),
        ("0,2,-1,1", ["0", "2"], True),
        ("0,,1", ["0"], True),
        ('"0,1"', [], True),
        ("all", [], True),
        ("0-3", [], True),
    ],
)
def test_a_list_reads_as_people_set_it(value, expected, warns):
    inventory = detect_devices(None, {CUDA: value})

    assert ids(inventory) == expected
    assert [repr(value) in warning for warning in inventory.warnings] == [True] * warns


@pytest.mark.parametrize("value", ["4,6", "", "NoDevFiles"])
def test_more_gpus_than_the_list_holds_is_an_error_that_quotes_it(value):
    with pytest.raises(ValueError, match=f"num_gpus=3, but {CUDA}='{value}'"):
        detect_devices(3, {CUDA: value})


@pytest.mark.parametrize("count", [-1, 1.5, float("nan"), float("inf")])
def test_a_node_has_a_whole_number_of_gpus(count):
    with pytest.raises(ValueError, match="not a count of devices"):
        detect_devices(count, {})


@pytest.mark.parametrize("value", ["0,1,0", "1,01", "GPU-00c0,GPU-00c0ffee", "0,GPU-00c0"])
def test_a_device_listed_twice_is_refused_unless_no_gpu_is_wanted(install, value):
    install(gpus(2))

    with pytest.raises(ValueError, match="twice"):
        detect_devices(None, {CUDA: value})
    assert detect_devices(0, {CUDA: value}).devices == ()


@pytest.mark.parametrize("missing", ["5", "GPU-ffff"])
def test_a_list_ends_at_a_device_that_is_not_there_unless_the_count_insists(install, missing):
    install(gpus(2))
    found, insisted = (detect_devices(count, {CUDA: f"0,{missing},1"}) for count in (None, 3))

    assert (ids(found), ids(insisted)) == (["0"], ["0", missing, "1"])
    assert all(f"{missing} matches none of the 2" in inventory.warnings[0] for inventory in (found, insisted))


def test_an_index_among_unlike_cards_is_matched_only_in_pci_order(install):
    install([gpu(0, "Tesla T4", 16 * GIB), gpu(1)])

    assert detect_devices(None, {CUDA: "0"}).devices == (Device("0", None, None, None),)
    assert detect_devices(None, {CUDA: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).devices[0].model == "T4"
    assert detect_devices(None, {CUDA: "GPU-10c0"}).devices[0].model == "H100"


def test_each_mig_instance_is_a_device_under_its_name(install):
    cards = install([gpu(0, mig=[mig(0), mig(1)]), gpu(1)])
    inventory = detect_devices(None, {})

    assert ids(inventory) == [mig(0)["uuid"], mig(1)["uuid"], cards[1]["uuid"]]
    assert inventory.from_list
    assert inventory.devices[1] == Device(mig(1)["uuid"], mig(1)["uuid"], "H100", 10 * GIB)
    assert detect_devices(None, {CUDA: mig(1)["uuid"]}).devices == inventory.devices[1:2]
    assert detect_devices(None, {CUDA: f"MIG-{cards[0]['uuid']}/1/0"}).devices[0].model == "H100"


@pytest.mark.parametrize("environ", [{}, {CUDA: "0,1"}])
def test_under_a_broken_driver_a_node_offers_no_gpu_and_refuses_to_make_logical_ones(install, environ):
    install(gpus(2), FakeNvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    inventory = detect_devices(None, environ)

    assert inventory.devices == ()
    assert "NVML error 18" in inventory.warnings[0]
    assert detect_devices(0, environ).warnings == ()
    with pytest.raises(ValueError, match="num_gpus=2, but NVIDIA's driver does not answer"):
        detect_devices(2, environ)


@pytest.mark.parametrize("environ", [{}, {CUDA: "0,1,2"}])
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(("state", "cause"), [({"lost": True}, "cannot reach it"), ({"mig": []}, "MIG mode")])
def test_an_unusable_card_is_left_out_and_the_others_go_by_uuid(install, environ, count, state, cause):
    cards = install([gpu(0), gpu(1, **state), gpu(2)])
    inventory = detect_devices(count, environ)

    assert ids(inventory) == [cards[0]["uuid"], cards[2]["uuid"]]
    assert inventory.from_list
    assert ["GPU 1 gets no work" in text and cause in text for text in inventory.warnings] == [True]


def test_a_hidden_driver_on_wsl_is_a_warning(monkeypatch):
    monkeypatch.setattr(gpu_drivers, "is_hidden_on_wsl", lambda: True)

    assert "/usr/lib/wsl/lib" in detect_devices(None, {}).warnings[0]


def test_mixed_cards_are_a_warning(install):
    install([gpu(0, "Tesla T4", 16 * GIB), gpu(1)])

    assert "several models (T4, H100)" in detect_devices(None, {}).warnings[0]
    assert detect_devices(1, {}).warnings == ()


def test_a_gpu_without_memory_of_its_own_has_the_hosts_and_keeps_its_other_figures(install):
    install([gpu(0, "NVIDIA GB10", None, utilization=40, processes=[[7, GIB]])])
    inventory = detect_devices(None, {})
    (load,) = DeviceMonitor(inventory).sample()

    assert inventory.devices[0].memory == load["memory_total"] == psutil.virtual_memory().total
    assert (load["utilization"], load["processes"]) == (40, {7: GIB})


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("Tesla V100-PCIE-16GB", "V100"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA TITAN RTX", "TITAN-RTX"),
        ("", None),
    ],
)
def test_a_model_has_a_short_name(name, model):
    assert short_model(name) == model


def test_slurms_copies_of_the_list_do_not_make_a_machine_amd():
    inventory = detect_devices(None, dict.fromkeys([CUDA, ROCR, "GPU_DEVICE_ORDINAL"], "4,6"))

    assert device_environment(inventory, [1]) == {CUDA: "6"}


def seen_by_rocm(environ, count=4):
    cards = [str(n) for n in range(count)]
    for value in (environ.get(ROCR), environ.get(HIP) or environ.get(CUDA) or None):
        if value is not None:
            cards = [cards[int(n)] for n in value.split(",") if n.isdigit() and int(n) < len(cards)]
    return cards


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ["0", "1", "2", "3"]),
        ({HIP: "3,1"}, ["3", "1"]),
        ({CUDA: "3,1"}, ["3", "1"]),
        ({ROCR: "2,3"}, ["2", "3"]),
        ({ROCR: "1,2,3", HIP: "2,0"}, ["3", "1"]),
        ({ROCR: "1,2,3", CUDA: "1,2"}, ["2", "3"]),
        ({ROCR: "2,3", CUDA: "2,3", "GPU_DEVICE_ORDINAL": "2,3"}, ["2", "3"]),
    ],
)
def test_a_worker_sees_its_amd_devices_through_both_filters(four_amd_cards, environ, expected):
    inventory = detect_devices(None, environ)

    assert ids(inventory) == expected
    for positions in ([], [0], [1], [1, 0]):
        worker = {**environ, **device_environment(inventory, positions)}
        assert seen_by_rocm(worker) == [expected[position] for position in positions]
        assert worker["GPU_DEVICE_ORDINAL"] is None


def test_an_inner_amd_list_that_points_past_the_outer_one_is_refused(four_amd_cards):
    with pytest.raises(ValueError, match=f"{HIP} counts from 0 among the 2"):
        detect_devices(None, {ROCR: "2,3", HIP: "3"})


def test_amd_cards_are_the_gpu_nodes_that_we_may_open(tmp_path):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {
        "dev/kfd": "",
        "dev/dri/renderD129": "",
        f"{nodes}/0/properties": "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0\n",
        f"{nodes}/1/properties": "simd_count 1216\ndrm_render_minor 128\nunique_id 1\n",
        f"{nodes}/2/properties": "simd_count 1216\ndrm_render_minor 129\nunique_id 255\n",
        "sys/class/drm/renderD129/device/product_name": "AMD Instinct MI300X OAM\n",
        "sys/class/drm/renderD129/device/mem_info_vram_total": "1024\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert amd_cards(str(tmp_path)) == [Card("GPU-00000000000000ff", "AMD-Instinct-MI300X-OAM", 1024)]


def test_the_monitor_follows_uuids_and_gives_none_where_nvml_does_not_answer(install):
    cards = install([gpu(0), gpu(1, used=GIB, utilization=40, processes=[[7, GIB], [8, None]])])
    monitor = DeviceMonitor(detect_devices(3, {CUDA: "1,0,9"}))
    cards[0]["lost"] = True

    assert monitor.sample() == [
        {"memory_used": GIB, "memory_total": 80 * GIB, "utilization": 40, "processes": {7: GIB, 8: 0}},
        None,
        None,
    ]


def detect_in_child(environment):
    source = (
        "import sys; from aliquot._node.machine.devices import detect_devices; "
        "print(len(detect_devices(None, {}).devices), 'pynvml' in sys.modules)"
    )
    return subprocess.check_output(
        [sys.executable, "-c", source], env={**os.environ, **environment}, text=True
    )


def test_a_child_process_finds_the_fake_cards(tmp_path):
    assert detect_in_child(child_environment(tmp_path, gpus(3))) == "3 True\n"


@pytest.mark.skipif(
    any(map(os.path.exists, gpu_drivers._NVIDIA_FILES)), reason="NVIDIA's driver is installed"
)
def test_pynvml_is_not_imported_without_a_driver():
    assert detect_in_child({}).endswith("False\n")
