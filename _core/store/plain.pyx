# Plain values: a few scalars and NumPy arrays, in tuples, lists and dictionaries. Most arguments and results
# are such. pickle would take several times as long over them as the rest of the call does, mostly in
# importing the array's class, so their stream is a tag for each item, followed by its contents.

from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8

cdef enum:
    MOST_PLAIN_ITEMS = 64
    LONG_TEXT = 256  # Not to be written twice.

cdef enum PlainTag:
    TAG_NONE
    TAG_FALSE
    TAG_TRUE
    TAG_INT
    TAG_FLOAT
    TAG_STR
    TAG_BYTES
    TAG_TUPLE
    TAG_LIST
    TAG_DICT
    TAG_ARRAY

cdef dict dtypes = {}  # By name.


@cython.no_gc
@cython.final
cdef class PlainWriter:
    cdef string stream
    cdef list buffers
    cdef Py_ssize_t copied, items, unique
    cdef PyObject* seen[MOST_PLAIN_ITEMS]

    cdef bint write(self, value) except -1:
        """False if the value is not plain."""
        cdef double number
        self.items += 1
        if self.items > MOST_PLAIN_ITEMS:
            return False
        kind = type(value)
        if kind is ndarray:
            return self.is_new(value) and self.write_array(value)
        if kind is tuple or kind is list:
            if len(value) > MOST_PLAIN_ITEMS or not self.is_new(value):
                return False
            self.write_word(TAG_TUPLE if kind is tuple else TAG_LIST, len(value))
            for item in value:
                if not self.write(item):
                    return False
        elif kind is dict:
            if len(<dict>value) > MOST_PLAIN_ITEMS or not self.is_new(value):
                return False
            self.write_word(TAG_DICT, len(<dict>value))
            for key, item in (<dict>value).items():
                if not (self.write(key) and self.write(item)):
                    return False
        elif not is_scalar(value):
            return False
        elif kind is str or kind is bytes:
            return (len(value) <= LONG_TEXT or self.is_new(value)) and self.write_text(value)
        elif kind is int:
            self.write_word(TAG_INT, value)
        elif kind is float:
            number = value
            self.stream.push_back(TAG_FLOAT)
            self.stream.append(<char*>&number, sizeof(number))
        else:
            self.stream.push_back(TAG_NONE if value is None else TAG_TRUE if value is True else TAG_FALSE)
        return True

    cdef bint is_new(self, value) noexcept:
        """What occurs twice is left to pickle, which keeps it one object."""
        for i in range(self.unique):
            if self.seen[i] == <PyObject*>value:
                return False
        self.seen[self.unique] = <PyObject*>value
        self.unique += 1
        return True

    cdef int write_word(self, PlainTag tag, int64_t word) except -1:
        self.stream.push_back(tag)
        self.stream.append(<char*>&word, sizeof(word))
        return 0

    cdef bint write_text(self, text) except -1:
        cdef const char* start
        cdef Py_ssize_t size
        if type(text) is bytes:
            start, size = PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text)
        else:
            try:
                start = PyUnicode_AsUTF8AndSize(text, &size)
            except UnicodeEncodeError:
                return False
        self.write_word(TAG_BYTES if type(text) is bytes else TAG_STR, size)
        self.stream.append(start, size)
        return True

    cdef bint write_array(self, array) except -1:
        dtype = array.dtype
        name = dtype_names.get(<uintptr_t><PyObject*>dtype)
        if name is None or (serializers and ndarray in serializers):
            return False
        cdef Part part = Part.__new__(Part)
        part.point_at(array, PyBUF_STRIDES)
        if not PyBuffer_IsContiguous(&part.view, b"C"):
            return False
        part.access = OWN_COPY if admit_copy(&self.copied, part.size) else access_in_place(part.size)
        self.buffers.append(part)
        self.write_word(TAG_ARRAY, part.view.ndim)
        for i in range(part.view.ndim):
            self.write_word(TAG_INT, part.view.shape[i])
        return self.write_text(name)


@cython.no_gc
@cython.final
cdef class PlainReader:
    cdef const char* at
    cdef const char* end
    cdef list buffers
    cdef Py_ssize_t arrays

    cdef read(self):
        cdef char tag = self.take(1)[0]
        cdef int64_t word
        cdef double number
        if tag <= TAG_TRUE:
            return None if tag == TAG_NONE else tag == TAG_TRUE
        if tag == TAG_FLOAT:
            memcpy(&number, self.take(sizeof(number)), sizeof(number))
            return number
        memcpy(&word, self.take(sizeof(word)), sizeof(word))
        if tag == TAG_INT:
            return word
        if tag == TAG_STR:
            return PyUnicode_DecodeUTF8(self.take(word), word, NULL)
        if tag == TAG_BYTES:
            return PyBytes_FromStringAndSize(self.take(word), word)
        items = [self.read() for _ in range(2 * word if tag == TAG_DICT else word)]
        if tag == TAG_DICT:
            return {items[i]: items[i + 1] for i in range(0, len(items), 2)}
        if tag == TAG_ARRAY:
            return self.read_array(tuple(items))
        return tuple(items) if tag == TAG_TUPLE else items

    cdef read_array(self, tuple shape):
        global ndarray
        name = self.read()
        if (dtype := dtypes.get(name)) is None:
            if ndarray is None:
                from numpy import ndarray as found

                ndarray = found
            dtype = dtypes[name] = ndarray(0, name).dtype
        self.arrays += 1
        return ndarray(shape, dtype, self.buffers[self.arrays - 1])

    cdef const char* take(self, int64_t size) except NULL:
        if not 0 <= size <= self.end - self.at:
            raise pickle.UnpicklingError("A value ends in the middle of an item.")
        self.at += size
        return self.at - size


cpdef pack_plain(value):
    cdef PlainWriter writer = PlainWriter.__new__(PlainWriter)
    writer.buffers = []
    writer.stream.push_back(PLAIN_STREAM)
    return assemble([<bytes>writer.stream], writer.buffers) if writer.write(value) else None


cdef read_plain(const char* start, size_t size, list buffers):
    cdef PlainReader reader = PlainReader.__new__(PlainReader)
    reader.at, reader.end, reader.buffers = start + 1, start + size, buffers
    return reader.read()


cdef bint is_silent(const char* start, size_t size) noexcept:
    """Whether `unpack` makes the value that lies here without running any bytecode."""
    cdef LayoutHeader header
    if size and start[0] == PLAIN_STREAM:
        return True
    if ndarray is None or size < sizeof(header):
        return False
    memcpy(&header, start, sizeof(header))
    cdef size_t stream = sizeof(header) + sizeof(LayoutEntry) * header.buffers
    return header.magic == LAYOUT_MAGIC and stream < size and start[stream] == PLAIN_STREAM
