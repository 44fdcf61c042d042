# What a request asks for, and where it may run.

# A request in bytes has this, and one unit of "GPU": the least share that those bytes can become.
GPU_MEMORY = "GPU memory"
MODEL_PREFIX = "accelerator_type:"
IMPLICIT_PREFIX = "node:__internal_implicit_resource_"  # Every node has 1 of any resource with such a name.

cdef struct NamedAmount:
    int resource  # A position in the ledger's list of names.
    int64_t units

cdef struct Demand:
    int64_t serial  # Tells the search which of its notes are about this demand.
    int64_t cpu
    int64_t gpu
    int64_t gpu_memory  # Of one device.
    bint default_cpu
    bint is_picky  # Whether it matters which card it gets: it asks in bytes, or names a model.
    vector[NamedAmount] others  # Ascending by resource.

cdef enum:
    SHAPES_REMEMBERED = 4096

cdef int64_t last_request_serial = 0


cdef int64_t next_request_serial() noexcept:
    global last_request_serial
    last_request_serial += 1
    return last_request_serial


cdef inline bint demands_nothing(const Demand* demand) noexcept:
    return demand.cpu == 0 and demand.gpu == 0 and demand.others.empty()


@cython.final
@cython.auto_pickle(False)
cdef class Shape:
    """A request, compiled by `Ledger.shape`."""

    cdef Demand demand
    cdef list names  # Of the ledger that compiled it.
    cdef tuple key  # Equal for equal requests.

    def __init__(self):
        raise TypeError("A Shape cannot be made directly. Call Ledger.shape(amounts).")

    @property
    def amounts(self):
        return dict(self.key[0])

    def __repr__(self):
        return f"Shape({self.amounts}{', default_cpu=True' if self.demand.default_cpu else ''})"


@cython.final
@cython.auto_pickle(False)
cdef class NodeSet:
    """The nodes that a request may use."""

    cdef vector[int64_t] ascending
    cdef int64_t serial
    cdef frozenset nodes

    def __cinit__(self, nodes):
        self.nodes = frozenset(nodes)
        self.ascending = sorted(self.nodes)
        self.serial = next_request_serial()

    def __contains__(self, node):
        return node in self.nodes

    def __repr__(self):
        return f"NodeSet({sorted(self.nodes)})"


cdef inline const vector[int64_t]* allowed_nodes(NodeSet nodes) noexcept:
    if nodes is None:
        return NULL
    return &nodes.ascending


cdef extern from "<algorithm>" nogil:
    bint is_among "std::binary_search"(const int64_t* first, const int64_t* last, int64_t value)


cdef inline bint allows_node(const vector[int64_t]* allowed, int64_t node) noexcept:
    return allowed == NULL or is_among(allowed.const_data(), allowed.const_data() + allowed.size(), node)


@cython.final
@cython.auto_pickle(False)
cdef class _Vocabulary:
    """Numbers a ledger's resource names, and compiles its shapes."""

    cdef list names
    cdef dict numbers
    cdef dict shapes
    cdef vector[int] implicit

    def __cinit__(self):
        self.names, self.numbers, self.shapes = [], {}, {}

    cdef Shape shape(self, amounts, bint default_cpu):
        checked = [(name, checked_units(name, units)) for name, units in amounts.items()]
        key = (tuple(sorted([item for item in checked if item[1]])), default_cpu)
        shape = self.shapes.get(key)
        if shape is None:
            if len(self.shapes) == SHAPES_REMEMBERED:
                self.shapes.clear()
            shape = self.shapes[key] = self.compile(key)
        return shape

    cdef Shape compile(self, tuple key):
        cdef Shape shape = Shape.__new__(Shape)
        shape.names, shape.key = self.names, key
        amounts = dict(key[0])
        shape.demand.serial = next_request_serial()
        shape.demand.cpu = amounts.pop("CPU", 0)
        shape.demand.gpu = amounts.pop("GPU", 0)
        shape.demand.gpu_memory = amounts.pop(GPU_MEMORY, 0)
        if shape.demand.gpu_memory and shape.demand.gpu != 1:
            raise ValueError(f"A request for {GPU_MEMORY} has one unit of GPU, not {shape.demand.gpu}.")
        names_model = any([name.startswith(MODEL_PREFIX) for name in amounts])
        shape.demand.is_picky = shape.demand.gpu_memory or (shape.demand.gpu and names_model)
        shape.demand.default_cpu = key[1]
        for resource, units in sorted([(self.number(name), units) for name, units in amounts.items()]):
            shape.demand.others.push_back(NamedAmount(resource, units))
        return shape

    cdef int number(self, name) except -1:
        if name not in self.numbers:
            self.numbers[name] = len(self.names)
            self.names.append(name)
            if name.startswith(IMPLICIT_PREFIX):
                self.implicit.push_back(self.numbers[name])
        return self.numbers[name]

    cdef const Demand* demand_of(self, Shape shape) except NULL:
        if shape is None or shape.names is not self.names:
            raise ValueError("The shape was not compiled by this ledger. Make it with this ledger's shape().")
        return &shape.demand


cdef checked_units(name, units):
    if not isinstance(name, str):
        raise TypeError(f"A resource is named {name!r}, but a name must be a string.")
    if isinstance(units, bool) or not hasattr(units, "__index__"):
        raise TypeError(f"{name} is {units!r}, but the ledger counts in units. Convert it with to_units.")
    units = operator.index(units)
    if not 0 <= units <= MAX_AMOUNT * WHOLE:
        raise ValueError(f"{name} is {units} units, but an amount must be from 0 to {MAX_AMOUNT * WHOLE:,}.")
    if name == "GPU" and not is_gpu_amount(units):
        raise ValueError(
            f"GPU is {units / WHOLE}, but it must be a fraction of one device or a whole number of devices."
        )
    return units
