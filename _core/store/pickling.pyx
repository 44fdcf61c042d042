# What a pickler hands over while it works on one value. NumPy's arrays are reduced here, since a value may
# have thousands, and this needs no more of NumPy than the buffer protocol.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous

cdef extern from "Python.h":
    object PyPickleBuffer_FromObject(object source)
    const Py_buffer* PyPickleBuffer_GetBuffer(object buffer) except NULL

cdef object ndarray = None  # Known from the first array on.
cdef dict dtype_names = {}  # By id, of NumPy's built-in dtypes, which live for ever.
cdef dict serializers = {}

SERIALIZERS = serializers


@cython.final
cdef class Buffers:
    cdef public Py_ssize_t capturing
    cdef readonly object latest
    cdef readonly dict storages
    cdef Py_ssize_t copied
    cdef list stream, out_of_band, deferred
    cdef object reduce_other

    def __init__(self, reduce_other):
        self.reduce_other = reduce_other
        self.stream, self.out_of_band, self.deferred, self.storages = [], [], [], {}

    def write(self, chunk):
        self.stream.append(chunk)

    def reduce(self, value):
        self.latest = value
        if not serializers or type(value) not in serializers:
            if type(value) is ndarray:
                return self.reduce_array(value)
            if value is ndarray:
                return NotImplemented
        return self.reduce_other(value)

    cpdef reduce_array(self, array, bint stays_writable=False):
        global ndarray
        ndarray = type(array)
        dtype = array.dtype
        name = dtype_names.get(<uintptr_t><PyObject*>dtype)
        if name is None:
            if dtype.hasobject or not dtype.itemsize:
                return NotImplemented
            name = dtype
            if dtype.isbuiltin == 1:
                name = dtype_names[<uintptr_t><PyObject*>dtype] = dtype.str
        cdef Part part = Part.__new__(Part)
        part.point_at(array, PyBUF_STRIDES)  # With no format, which dates and the like do not have.
        cdef bint is_transposed = not PyBuffer_IsContiguous(&part.view, b"C")
        if is_transposed and not PyBuffer_IsContiguous(&part.view, b"F"):
            part, is_transposed = part_of(array.copy("C")), False
        if self.admit(part.size):
            part.access = OWN_COPY
        else:
            part.access = WRITABLE_VIEW if stays_writable else self.access_to(part.size)
        if is_transposed:
            return ndarray, (array.shape, name, PyPickleBuffer_FromObject(part), 0, None, "F")
        return ndarray, (array.shape, name, PyPickleBuffer_FromObject(part))

    cpdef bint admit(self, Py_ssize_t size) noexcept:
        return admit_copy(&self.copied, size)

    def offer(self, buffer):
        cdef const Py_buffer* view = PyPickleBuffer_GetBuffer(buffer)
        cdef Part part
        if type(view.obj) is Part:
            part = <Part>view.obj
        elif self.admit(view.len):
            return True
        else:
            part = part_of(buffer)
            part.access = self.access_to(part.size)
        self.out_of_band.append(part)
        return False

    def defer(self, contents):
        cdef Part part = Part.__new__(Part)
        part.access = WRITABLE_VIEW
        self.deferred.append((part, contents))
        return PyPickleBuffer_FromObject(part)

    def finish(self):
        stream, buffers = self.stream, self.out_of_band
        self.stream, self.out_of_band, self.latest, self.copied = [], [], None, 0
        if self.storages:
            self.storages.clear()
        while self.deferred:
            part, contents = self.deferred.pop()
            (<Part>part).point_at(contents(), PyBUF_SIMPLE)
        return assemble(stream, buffers)

    cdef Access access_to(self, Py_ssize_t size) noexcept:
        return WRITABLE_VIEW if self.capturing else access_in_place(size)
