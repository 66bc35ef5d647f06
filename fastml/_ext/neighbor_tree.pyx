"""A k-d tree with tight boxes and leaves that are panels, for any Minkowski distance."""

import numpy as np

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from libcpp.atomic cimport atomic

from .matrix cimport Matrix, as_matrix, load_rows, stored_value, value_bytes
from .neighbor_metric cimport CHEBYSHEV, EUCLIDEAN, STRIP, Panel, Query, add_term, measure
from .neighbor_route cimport Batch, Plan, Route
from .simd cimport (
    DOUBLE_LANES, Vec, ceil_div, intp, keep_first, lane_max, lane_sum, load, load_first, load_wide,
    prefetch, round_up, splat, store, stored, vabs, vmax,
)
from .threads cimport Job

cdef enum:
    LEAF_ROWS = 64  # measuring these costs about as much as deciding whether to
    MAX_DEPTH = 100  # deeper nodes stay large leaves, which bounds the stack and the build
    MAX_SAMPLE = 64  # rows that choose a split
    SUBTREE_ROWS = 1 << 14  # one task builds a subtree this small, while its rows are in L2
    NEIGHBOURHOOD_ROWS = 256  # queries are sorted into nodes of this size
    QUERIES_PER_TASK = 256
    LOOK_AHEAD = 48  # rows; enough to hide a read from memory

# What a node's `column` holds where it has no children.
cdef enum:
    LEAF = -1
    EQUAL_ROWS = -2  # a leaf of any size, whose rows are all the same
    UNBUILT = -3


cdef struct Node:
    double pivot  # rows at or below it go left
    int column
    int left  # the right child follows it
    int start  # of the node's rows in the tree's order, within which they ascend
    int count
    int depth


# The far side of a split, put off until the near side has been searched.
cdef struct Detour:
    intp node
    double gap  # between the query and the pivot


cdef class Tree(Route):
    """For dense X. It holds one copy of the rows, in their own type."""

    cdef Node* nodes
    cdef int* rows
    cdef char* values  # leaf after leaf, each of shape (n_features, count)
    cdef char* boxes  # (n_nodes, 2, n_features): the lowest and highest values

    def __init__(self, X, norm):
        Route.__init__(self, X, norm)
        if self.X.sparse:
            raise TypeError("A tree needs dense rows.")
        cdef intp n = self.X.n_rows, d = self.X.n_cols, size = value_bytes(&self.X)
        cdef _Builder builder = _Builder.__new__(_Builder)
        # Enough for leaves a quarter full. If the nodes run out, some leaves stay large.
        builder.max_nodes = 1 + 2 * (4 * n // LEAF_ROWS + 16)
        self.nodes = <Node*>self.allocate(builder.max_nodes * sizeof(Node))
        self.rows = <int*>self.allocate(n * sizeof(int))
        self.values = self.allocate((n * d + STRIP) * size)
        self.boxes = self.allocate((2 * builder.max_nodes * d + DOUBLE_LANES) * size)
        builder.build(self)

    cdef char* allocate(self, intp n_bytes) except NULL:
        cdef unsigned char[::1] view = np.zeros(n_bytes, np.uint8)
        self.arrays.append(view.base)
        return <char*>&view[0]

    cdef Plan plan(self, const Matrix* Q, intp k) except *:
        return Plan(
            batch_size=QUERIES_PER_TASK, divisible=False, dense_queries=True,
            work=min(self.X.n_rows, 500 + 20 * k) * (self.X.n_cols + 2.0), scratch_bytes=0,
            scratch_per_query=0,
        )

    cdef object reorder(self, object Q):
        """Queries that are close together go together, so that they find their leaves in cache."""
        cdef _Locate job = _Locate.__new__(_Locate)
        job.Q, job.nodes = as_matrix(Q), self.nodes
        cdef intp n = job.Q.n_rows
        if n < QUERIES_PER_TASK or job.Q.sparse:
            return None
        job.places = places = np.zeros(n, np.intc)
        job.run(ceil_div(n, QUERIES_PER_TASK), 100.0 * n)
        return places.argsort()

    cdef void find(self, const Batch* batch, Job job, char* scratch) noexcept nogil:
        cdef intp q
        for q in range(batch.count):
            if self.X.single:
                _explore(self, <const float*>self.boxes, batch.queries + q)
            else:
                _explore(self, <const double*>self.boxes, batch.queries + q)
            if batch.queries[q].n_measured > 16 * LEAF_ROWS and job.interrupted():
                return


cdef void _explore(Tree tree, const stored* boxes, Query* query) noexcept nogil:
    """Depth first, taking the query's own side of each split before the other."""
    cdef Detour detours[MAX_DEPTH + 1]
    cdef const Node* nodes = tree.nodes
    cdef const Node* node
    cdef intp index, n_detours = 1, d = tree.X.n_cols
    cdef bint euclidean = tree.metric.kind == EUCLIDEAN
    cdef double gap
    cdef Panel leaf = Panel(NULL, stored is float, 0, d, NULL, 0)
    detours[0] = Detour(0, 0)
    while n_detours:
        n_detours -= 1
        index, gap = detours[n_detours].node, detours[n_detours].gap
        if euclidean and gap * gap > query.bound:  # cheaper than the box
            continue
        node = nodes + index
        if node.column >= 0 and _is_too_far(tree, boxes + 2 * d * index, query):
            continue
        while node.column >= 0:
            gap = query.values[node.column] - node.pivot
            index = node.left + (gap > 0)
            detours[n_detours] = Detour(node.left + (not gap > 0), gap)
            n_detours += 1
            node = nodes + index
        if _is_too_far(tree, boxes + 2 * d * index, query):
            continue
        leaf.values = tree.values + node.start * d * sizeof(stored)
        leaf.rows, leaf.stride, leaf.count = tree.rows + node.start, node.count, node.count
        if node.column == EQUAL_ROWS and query.found.k:
            leaf.count = min(leaf.count, query.found.k)
        measure(&tree.metric, &leaf, query, 1)


cdef inline bint _is_too_far(Tree tree, const stored* box, const Query* query) noexcept nogil:
    cdef Vec[double] value, gap, total = splat(0.0), weight = splat(1.0)
    cdef intp j, d = tree.X.n_cols
    if query.bound == INFINITY:
        return False
    for j from 0 <= j < d by DOUBLE_LANES:
        value = load(query.values + j)
        gap = vmax(load_wide(box + j) - value, value - load_wide(box + d + j))
        gap = keep_first(vmax(gap, splat(0.0)), d - j)
        if tree.metric.weights:
            weight = load_first(tree.metric.weights + j, min(<intp>DOUBLE_LANES, d - j))
        add_term(tree.metric.kind, &tree.metric, gap, weight, &total)
    return (lane_max(total) if tree.metric.kind == CHEBYSHEV else lane_sum(total)) > query.bound


cdef class _Locate(Job):
    cdef Matrix Q
    cdef const Node* nodes
    cdef int[::1] places

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        cdef Matrix Q = self.Q
        cdef intp q, first = index * QUERIES_PER_TASK
        cdef intp stop = min(first + QUERIES_PER_TASK, Q.n_rows)
        cdef int* places = &self.places[0]
        cdef const Node* node
        cdef bint moved = True
        cdef double value
        while moved:  # all queries step down together, so that none waits for its own loads
            moved = False
            for q in range(first, stop):
                node = self.nodes + places[q]
                if node.column >= 0 and node.count > NEIGHBOURHOOD_ROWS:
                    value = stored_value(&Q, q * Q.row_stride + node.column * Q.col_stride)
                    places[q], moved = node.left + (value > node.pivot), True
        for q in range(first, stop):
            places[q] = self.nodes[places[q]].start


cdef class _Builder(Job):
    """Splits large nodes a level at a time, and small ones all the way down."""

    cdef Tree tree
    cdef intp max_nodes
    cdef atomic[intp] n_nodes
    cdef int[::1] spare, level

    cdef int build(self, Tree tree) except -1:
        cdef intp i, n = tree.X.n_rows, d = tree.X.n_cols, seen = 0
        self.tree, self.spare = tree, np.empty(n, np.intc)
        for i in range(n):
            tree.rows[i] = i
        tree.nodes[0] = Node(0, UNBUILT, 0, 0, n, 0)
        self.n_nodes.store(1)
        while True:
            level = [i for i in range(seen, self.used()) if tree.nodes[i].column == UNBUILT]
            if not level:
                break
            seen, self.level = self.used(), np.array(level, np.intc)
            self.run(len(level), 20.0 * n, 8 * (MAX_SAMPLE + 2) * round_up(d, DOUBLE_LANES))
        if tree.X.single:
            _join_boxes(tree.nodes, self.used(), <float*>tree.boxes, d)
        else:
            _join_boxes(tree.nodes, self.used(), <double*>tree.boxes, d)
        return 0

    cdef intp used(self) noexcept:
        return min(self.n_nodes.load(), self.max_nodes)

    cdef void task(self, intp index, char* scratch) noexcept nogil:
        if self.tree.X.single:
            _grow(self, <const float*>self.tree.X.data, self.level[index], <double*>scratch)
        else:
            _grow(self, <const double*>self.tree.X.data, self.level[index], <double*>scratch)


cdef void _grow(_Builder builder, const stored* x, intp index, double* work) noexcept nogil:
    cdef const Matrix* X = &builder.tree.X
    cdef Node* nodes = builder.tree.nodes
    cdef Node* node = nodes + index
    cdef int* rows = builder.tree.rows + node.start
    cdef intp child, n_left = 0, d = X.n_cols
    node.column = LEAF
    if node.count > LEAF_ROWS and node.depth < MAX_DEPTH:
        if not _split_by_sample(X, rows, node, work):
            _split_by_first_difference(X, x, rows, node)
    if node.column >= 0:
        child = builder.n_nodes.fetch_add(2)
        if child >= builder.max_nodes:
            node.column = LEAF
    if node.column < 0:
        _fill_leaf(
            X, x, rows, node.count, <stored*>builder.tree.values + node.start * d,
            <stored*>builder.tree.boxes + 2 * d * index,
        )
        return

    n_left = _partition(X, x, node, rows, &builder.spare[node.start])
    node.left = child
    nodes[child] = Node(0, UNBUILT, 0, node.start, n_left, node.depth + 1)
    nodes[child + 1] = Node(0, UNBUILT, 0, node.start + n_left, node.count - n_left, node.depth + 1)
    for child in range(node.left, node.left + 2):
        if node.count <= SUBTREE_ROWS and not (node.count * d > 1 << 16 and builder.interrupted()):
            _grow(builder, x, child, work)


cdef bint _split_by_sample(
    const Matrix* X, const int* rows, Node* node, double* work
) noexcept nogil:
    """Cut the column that varies most in a sample at its mean; False if none varies."""
    cdef intp picks[MAX_SAMPLE]
    cdef intp i, j, best = 0, stride = round_up(X.n_cols, DOUBLE_LANES)
    cdef intp count = min(<intp>MAX_SAMPLE, 16 + node.count // 256), step = node.count // count
    cdef uint64_t state = node.start + node.count
    for i in range(count):
        state = state * 6364136223846793005ULL + 1442695040888963407ULL
        picks[i] = rows[i * step + <intp>((state >> 32) * step >> 32)]
    cdef double* sample = work + 2 * stride
    cdef double* means = work
    cdef double* spreads = work + stride
    cdef Vec[double] first, mean, spread
    load_rows(X, picks, 0, count, NULL, NULL, sample, stride)
    for j from 0 <= j < stride by DOUBLE_LANES:
        first, mean, spread = load(sample + j), splat(0.0), splat(0.0)
        for i in range(count):
            mean = mean + (load(sample + i * stride + j) - first)
        mean = first + mean / splat(<double>count)
        for i in range(count):
            spread = spread + vabs(load(sample + i * stride + j) - mean)
        store(means + j, mean)
        store(spreads + j, spread)
    for j in range(X.n_cols):
        best = j if spreads[j] > spreads[best] else best

    cdef double low = INFINITY, high = -INFINITY
    for i in range(count):
        low, high = min(low, sample[i * stride + best]), max(high, sample[i * stride + best])
    node.column, node.pivot = best, means[best] if low <= means[best] < high else low
    return low < high


cdef void _split_by_first_difference(
    const Matrix* X, const stored* x, const int* rows, Node* node
) noexcept nogil:
    cdef intp i, j
    cdef stored first, other
    for i in range(1, node.count):
        for j in range(X.n_cols):
            first = x[rows[0] * X.row_stride + j * X.col_stride]
            other = x[rows[i] * X.row_stride + j * X.col_stride]
            if first != other:
                node.column, node.pivot = j, min(first, other)
                return
    node.column = EQUAL_ROWS


cdef intp _partition(
    const Matrix* X, const stored* x, const Node* node, int* rows, int* spare
) noexcept nogil:
    """Stable, and without branches. Returns how many rows go left."""
    cdef intp i, n_left = 0, count = node.count, stride = X.row_stride
    cdef double pivot = node.pivot
    cdef int row
    x += node.column * X.col_stride
    for i in range(count):
        prefetch(x + rows[min(i + LOOK_AHEAD, count - 1)] * stride)
        row = rows[i]
        rows[n_left] = spare[i - n_left] = row
        n_left += x[row * stride] <= pivot
    memcpy(rows + n_left, spare, (count - n_left) * sizeof(int))
    return n_left


cdef void _fill_leaf(
    const Matrix* X, const stored* x, const int* rows, intp count, stored* panel, stored* box
) noexcept nogil:
    cdef intp i, j, stride = X.row_stride
    cdef stored value, low, high
    for j in range(X.n_cols):
        low, high = INFINITY, -INFINITY
        for i in range(count):
            panel[i] = value = x[rows[i] * stride]
            low, high = min(low, value), max(high, value)
        box[j], box[X.n_cols + j] = low, high
        x += X.col_stride
        panel += count


cdef void _join_boxes(const Node* nodes, intp n_nodes, stored* boxes, intp d) noexcept nogil:
    """Children come after their parent, so going backwards finds their boxes ready."""
    cdef intp index, j
    cdef const stored* left
    for index in range(n_nodes - 1, -1, -1):
        if nodes[index].column >= 0:
            left = boxes + 2 * d * nodes[index].left
            for j in range(d):
                boxes[2 * d * index + j] = min(left[j], left[2 * d + j])
                boxes[2 * d * index + d + j] = max(left[d + j], left[3 * d + j])
