import sys

import psutil
import pynvml
import pytest

from aliquot._node.machine import gpu_drivers, gpu_names
from aliquot._node.machine.devices import detect_devices, device_environment, with_sizes
from aliquot._node.machine.gpu_drivers import Card, amd_cards
from aliquot._node.machine.resources import NodeOptions, survey
from aliquot.autoscaler._state import INSTANCE_LABEL
from tests.fake_nvml import GIB, FakeNvml, gpu, gpus, mig

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def install(monkeypatch, tmp_path):
    """Hide this machine's own GPUs, and let a test put in NVIDIA cards."""
    nvml = FakeNvml(tmp_path).install(monkeypatch)
    nvml.show([], pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    monkeypatch.setattr(gpu_drivers, "amd_cards", lambda: None)
    monkeypatch.setattr(gpu_drivers, "_PCI_DEVICES", str(tmp_path / "pci"))
    for name in (CUDA, HIP, ROCR):
        monkeypatch.delenv(name, raising=False)
    return nvml.show


def plug_in(folder, vendor="0x10de", kind="0x030200"):
    (slot := folder / "pci" / f"{vendor}{kind}").mkdir(parents=True)
    (slot / "vendor").write_text(f"{vendor}\n")
    (slot / "class").write_text(f"{kind}\n")


@pytest.fixture
def four_amd_cards(monkeypatch):
    monkeypatch.setattr(
        gpu_drivers, "amd_cards", lambda: [Card(f"GPU-a{n}", "MI300X", GIB) for n in range(4)]
    )


def ids(inventory):
    return [device.id for device in inventory.devices]


def described(inventory):
    return [(device.id, device.card.uuid, device.card.model, device.size) for device in inventory.devices]


def test_a_machine_without_gpus_gives_logical_ones_without_a_warning():
    inventory = detect_devices(2, {})

    assert detect_devices(None, {}).devices == ()
    assert described(inventory) == [("0", None, None, 0), ("1", None, None, 0)]
    assert (inventory.from_list, inventory.env, inventory.warnings) == (False, {}, ())


def test_devices_that_nvml_numbered_make_cuda_number_them_alike(install):
    cards = install(gpus(2))
    inventory = detect_devices(None, {})

    assert described(inventory)[1] == ("1", cards[1]["uuid"], "H100", 80 * GIB)
    assert device_environment(inventory, [1]) == {CUDA: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_more_gpus_than_the_machine_has_are_logical_with_a_warning(install):
    install(gpus(1))
    inventory = detect_devices(3, {})

    assert [device.card.model for device in inventory.devices] == ["H100", None, None]
    assert "The other 2 are logical" in inventory.warnings[0]


def test_a_lists_ids_reach_workers_in_its_order_and_under_its_numbering(install):
    cards = install(gpus(8))
    inventory = detect_devices(None, {CUDA: "7,4,6"})

    assert inventory.from_list
    assert inventory.devices[0].card.uuid == cards[7]["uuid"]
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

    assert described(detect_devices(None, {CUDA: "0"})) == [("0", None, None, 0)]
    assert detect_devices(None, {CUDA: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).devices[0].card.model == "T4"
    assert detect_devices(None, {CUDA: "GPU-10c0"}).devices[0].card.model == "H100"


@pytest.mark.parametrize(
    ("environ", "order", "warned"),
    [
        ({CUDA: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "PCI_BUS_ID", False),
        ({CUDA: "1"}, "FASTEST_FIRST", True),
        ({CUDA: "GPU-10c0"}, "FASTEST_FIRST", False),
    ],
)
def test_workers_count_unlike_cards_as_their_nodes_list_does(install, environ, order, warned):
    install([gpu(0, "Tesla T4", 16 * GIB), gpu(1)])
    inventory = detect_devices(None, environ)

    assert device_environment(inventory, [0]) == {CUDA: environ[CUDA], "CUDA_DEVICE_ORDER": order}
    assert ["health is not checked" in each for each in inventory.warnings] == [True] * warned


def test_each_mig_instance_is_a_device_under_its_name(install):
    cards = install([gpu(0, mig=[mig(0), mig(1)]), gpu(1)])
    inventory = detect_devices(None, {})

    assert ids(inventory) == [mig(0)["uuid"], mig(1)["uuid"], cards[1]["uuid"]]
    assert inventory.from_list
    assert described(inventory)[1] == (mig(1)["uuid"], mig(1)["uuid"], "H100", 10 * GIB)
    assert detect_devices(None, {CUDA: mig(1)["uuid"]}).devices == inventory.devices[1:2]
    assert detect_devices(None, {CUDA: f"MIG-{cards[0]['uuid']}/1/0"}).devices[0].card.model == "H100"


@pytest.mark.parametrize("environ", [{}, {CUDA: "0,1"}])
def test_under_a_broken_driver_a_node_offers_no_gpu_and_refuses_to_make_logical_ones(install, environ):
    install(gpus(2), pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    inventory = detect_devices(None, environ)

    assert inventory.devices == ()
    assert "version mismatch" in inventory.warnings[0]
    assert detect_devices(0, environ).warnings == ()
    with pytest.raises(ValueError, match="num_gpus=2, but NVIDIA's driver does not answer"):
        detect_devices(2, environ)


@pytest.mark.parametrize("environ", [{}, {CUDA: "0,1,2"}])
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, "cannot reach it"),
        ({"mig": []}, "MIG mode"),
        ({"mode": pynvml.NVML_COMPUTEMODE_PROHIBITED}, "Prohibited"),
        ({"bad_rows": 1}, "bad memory"),
    ],
)
def test_an_unusable_card_is_left_out_and_the_others_go_by_uuid(install, environ, count, state, cause):
    cards = install([gpu(0), gpu(1, **state), gpu(2)])
    inventory = detect_devices(count, environ)

    assert ids(inventory) == [cards[0]["uuid"], cards[2]["uuid"]]
    assert inventory.from_list
    assert ["GPU 1 gets no work" in text and cause in text for text in inventory.warnings] == [True]


def test_a_hidden_driver_on_wsl_is_a_warning_and_gives_no_logical_gpus(monkeypatch):
    monkeypatch.setattr(gpu_drivers, "is_hidden_on_wsl", lambda: True)

    assert "/usr/lib/wsl/lib" in detect_devices(None, {}).warnings[0]
    with pytest.raises(ValueError, match="num_gpus=1, but NVML finds no driver"):
        detect_devices(1, {})


def test_cards_whose_kernel_module_is_not_loaded_give_no_logical_gpus(tmp_path):
    plug_in(tmp_path, kind="0x060400")  # A bridge.
    plug_in(tmp_path, vendor="0x8086")
    assert ids(detect_devices(1, {}, autoscaled=True)) == ["0"]

    plug_in(tmp_path)
    with pytest.raises(ValueError, match="Driver Not Loaded"):
        detect_devices(1, {})


def test_an_autoscaled_node_with_a_card_missing_does_not_start(install):
    install(gpus(1))

    with pytest.raises(ValueError, match=r"started for 2 GPU\(s\), but its driver shows 1"):
        survey(NodeOptions(num_gpus=2, labels={INSTANCE_LABEL: "i-1"}), "host", "", head=False)


def test_mixed_cards_are_a_warning_and_each_model_is_offered_under_both_its_names(install):
    install([gpu(0, "NVIDIA GeForce RTX 4090", 24 * GIB), gpu(1)])
    offer = survey(NodeOptions(), "host", "", head=True)

    assert "several models (RTX-4090, H100)" in offer.inventory.warnings[0]
    assert detect_devices(1, {}).warnings == ()
    assert [name.partition(":")[2] for name in offer.spec.amounts if name.startswith("accel")] == [
        "RTX-4090",
        "GeForce-RTX-4090",
        "H100",
    ]


def test_a_card_that_admits_one_process_is_a_warning(install):
    install([gpu(0), gpu(1, mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)])

    assert "GPU 1: the compute mode is Exclusive" in detect_devices(None, {}).warnings[0]


def test_a_node_says_which_cards_nvlink_joins_and_where_they_are(install):
    places = [(7, 0), (3, 0), (7, 1), (3, 1), (9, 1), (-1, -1)]
    install([gpu(n, island=island, numa=numa, cores=[n, 40]) for n, (island, numa) in enumerate(places)])
    offer = survey(NodeOptions(), "host", "", head=True)

    assert [device.island for device in offer.spec.devices] == [0, 1, 0, 1, -1, -1]
    assert [device.numa for device in offer.spec.devices] == [0, 0, 1, 1, 1, -1]
    assert offer.inventory.devices[2].card.cores == {2, 40}


def test_sizes_go_to_logical_gpus_and_can_only_shrink_real_ones(install):
    logical = detect_devices(2, {})
    install(gpus(2))
    real = detect_devices(None, {})

    assert [device.size for device in with_sizes(logical, [5]).devices] == [5, 5]
    assert [device.size for device in with_sizes(real, [GIB, 80 * GIB]).devices] == [GIB, 80 * GIB]
    with pytest.raises(ValueError, match="it has only"):
        with_sizes(real, [81 * GIB])
    with pytest.raises(ValueError, match=r"3 size\(s\), but this node has 2"):
        with_sizes(logical, [1, 2, 3])


def test_a_gpu_without_memory_of_its_own_has_the_hosts(install):
    install([gpu(0, "NVIDIA GB10", None)])

    assert detect_devices(None, {}).devices[0].size == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("name", "ours", "rays"),
    [
        ("NVIDIA A100-SXM4-40GB", "A100", None),
        ("Tesla V100-PCIE-16GB", "V100", None),
        ("NVIDIA A10G", "A10G", None),
        ("NVIDIA GH200 480GB", "GH200", None),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000", None),
        ("NVIDIA GeForce RTX 4090", "RTX-4090", "GeForce-RTX-4090"),
        ("NVIDIA GeForce RTX 3080 Ti", "RTX-3080", "GeForce-RTX-3080-Ti"),
        ("NVIDIA TITAN RTX", "TITAN-RTX", None),
        ("", None, None),
    ],
)
def test_a_model_has_a_short_name_and_also_answers_to_rays(name, ours, rays):
    assert gpu_names.of_nvidia(name) == (ours, rays)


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
        f"{nodes}/2/properties": "simd_count 1216\ndrm_render_minor 129\nunique_id 255\nhive_id 77\n",
        "sys/class/drm/renderD129/device/product_name": "AMD Instinct MI300X\n",
        "sys/class/drm/renderD129/device/device": "0x74a1\n",
        "sys/class/drm/renderD129/device/numa_node": "1\n",
        "sys/class/drm/renderD129/device/local_cpus": "00000001,00000006\n",
        "sys/class/drm/renderD129/device/mem_info_vram_total": "1024\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    (card,) = amd_cards(str(tmp_path))
    assert (card.uuid, card.memory) == ("GPU-00000000000000ff", 1024)
    assert (card.model, card.alias) == ("AMD-Instinct-MI300X", "AMD-Instinct-MI300X-OAM")
    assert (card.island, card.numa, card.cores) == (0, 1, {1, 2, 32})


def test_pynvml_is_not_imported_without_a_driver(monkeypatch):
    if gpu_drivers._has_nvidia_driver():
        pytest.skip("NVIDIA's driver is installed")
    monkeypatch.delitem(sys.modules, "pynvml")

    assert detect_devices(None, {}).devices == ()
    assert "pynvml" not in sys.modules
