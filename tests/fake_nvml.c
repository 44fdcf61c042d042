/* A stand-in for libnvidia-ml.so.1, with NVML's C interface. fake_nvml.py writes the file that it reads at
 * every call. Like the real one, it refuses calls before nvmlInit, and handles that it never gave out. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, TIMEOUT = 10 };
enum { MOST = 32, XID_EVENT = 8, NVLINK = 2, P2P_NOT_SUPPORTED = 5, MIG_SLOTS = 7 };

typedef unsigned long long u64;

/* A card, or a MIG instance of the card `parent`. A figure of -1 is not supported. */
typedef struct {
    char uuid[96], name[96];
    long long memory, used, cores;
    int parent, error, mig, utilization, mode, bad_rows, island, numa;
} Unit;

typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Unit *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { int registered[MOST], seen; } EventSet;

static Unit units[MOST];
static struct { int unit, mps; unsigned pid; long long used; } processes[MOST];
static struct { int unit, xid, instance; } events[MOST];
static int unit_count, process_count, event_count, init_error, stalled, users;

static void read_state(void) {
    FILE *file = fopen(getenv("FAKE_NVML_STATE"), "r");
    if (!file || fscanf(file, "%d %d %d %d %d", &init_error, &stalled, &unit_count, &process_count, &event_count) != 5)
        abort();
    for (Unit *u = units; u < units + unit_count; u++)
        if (fscanf(file, "%95s %lld %lld %lld %d %d %d %d %d %d %d %d %95[^\n]", u->uuid, &u->memory, &u->used,
                   &u->cores, &u->parent, &u->error, &u->mig, &u->utilization, &u->mode, &u->bad_rows,
                   &u->island, &u->numa, u->name) != 13)
            abort();
    for (int i = 0; i < process_count; i++)
        if (fscanf(file, "%d %d %u %lld", &processes[i].unit, &processes[i].mps, &processes[i].pid, &processes[i].used) != 4)
            abort();
    for (int i = 0; i < event_count; i++)
        if (fscanf(file, "%d %d %d", &events[i].unit, &events[i].xid, &events[i].instance) != 3)
            abort();
    fclose(file);
}

static int enter(void) {
    for (read_state(); stalled; read_state())
        usleep(10000);
    return users ? OK : UNINITIALIZED;
}

static int reach(Unit *unit) {
    int error = enter();
    return error ? error : unit < units || unit >= units + unit_count ? INVALID_ARGUMENT : unit->error;
}

#define TRY(call) do { int error = (call); if (error) return error; } while (0)
#define NEED(condition) do { if (!(condition)) return NOT_SUPPORTED; } while (0)

static int nth_child(int parent, unsigned index, Unit **found) {
    for (Unit *unit = units; unit < units + unit_count; unit++)
        if (unit->parent == parent && !index--)
            return (*found = unit)->error;
    return parent < 0 ? INVALID_ARGUMENT : NOT_FOUND;
}

static int copy(char *to, unsigned size, const char *text) {
    return snprintf(to, size, "%s", text) < (int)size ? OK : INSUFFICIENT_SIZE;
}

static int fill_mask(u64 *words, unsigned count, u64 first) {
    memset(words, 0, count * sizeof *words);
    words[0] = first;
    return OK;
}

static int list_processes(Unit *unit, int mps, unsigned *count, Process *found) {
    TRY(reach(unit));
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < process_count; i++)
        if (processes[i].unit == unit - units && processes[i].mps == mps && ++*count <= room)
            found[*count - 1] = (Process){processes[i].pid, processes[i].used, -1, -1};
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlInitWithFlags(unsigned flags) { read_state(); TRY(init_error); users++; return OK; }
int nvmlShutdown(void) { TRY(enter()); users--; return OK; }
const char *nvmlErrorString(int error) { return "Unlisted Error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    TRY(enter());
    *count = 0;
    for (int i = 0; i < unit_count; i++)
        *count += units[i].parent < 0;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Unit **found) { TRY(enter()); return nth_child(-1, index, found); }

int nvmlDeviceGetHandleByUUID(const char *uuid, Unit **found) {
    TRY(enter());
    for (Unit *unit = units; unit < units + unit_count; unit++)
        TRY(unit->error);  // As nvml.h allows, one lost card fails the search for any other.
    for (Unit *unit = units; unit < units + unit_count; unit++)
        if (!strcmp(unit->uuid, uuid))
            return (*found = unit)->error;
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Unit *unit, char *to, unsigned size) { TRY(reach(unit)); return copy(to, size, unit->uuid); }
int nvmlDeviceGetName(Unit *unit, char *to, unsigned size) { TRY(reach(unit)); return copy(to, size, unit->name); }
int nvmlDeviceGetComputeMode(Unit *unit, int *mode) { TRY(reach(unit)); *mode = unit->mode; return OK; }

int nvmlDeviceGetRemappedRows(Unit *unit, unsigned *mild, unsigned *grave, unsigned *pending, unsigned *failed) {
    TRY(reach(unit));
    *mild = 1, *grave = 1, *pending = 1, *failed = unit->bad_rows;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Unit *unit, Memory *memory) {
    TRY(reach(unit));
    NEED(unit->memory >= 0);
    *memory = (Memory){unit->memory, unit->memory - unit->used, unit->used};
    return OK;
}

int nvmlDeviceGetUtilizationRates(Unit *unit, Utilization *rates) {
    TRY(reach(unit));
    NEED(unit->utilization >= 0);
    *rates = (Utilization){unit->utilization, 1};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Unit *unit, unsigned *count, Process *found) {
    return list_processes(unit, 0, count, found);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(Unit *unit, unsigned *count, Process *found) {
    return list_processes(unit, 1, count, found);
}

int nvmlDeviceGetMigMode(Unit *unit, unsigned *now, unsigned *pending) {
    TRY(reach(unit));
    NEED(unit->mig);
    *now = 1, *pending = 0;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Unit *unit, unsigned *count) { TRY(reach(unit)); *count = MIG_SLOTS; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Unit *unit, unsigned index, Unit **found) {
    TRY(reach(unit));
    return nth_child(unit - units, index, found);
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Unit *unit, Unit **card) {
    TRY(reach(unit));
    NEED(unit->parent >= 0);
    *card = units + unit->parent;
    return OK;
}

int nvmlDeviceGetGpuInstanceId(Unit *unit, unsigned *id) {
    TRY(reach(unit));
    NEED(unit->parent >= 0);
    *id = unit - units - unit->parent - 1; /* Instances follow their card. */
    return OK;
}

int nvmlDeviceGetCpuAffinity(Unit *unit, unsigned count, u64 *words) {
    TRY(reach(unit));
    NEED(unit->cores >= 0);
    return fill_mask(words, count, unit->cores);
}

int nvmlDeviceGetMemoryAffinity(Unit *unit, unsigned count, u64 *words, unsigned scope) {
    TRY(reach(unit));
    NEED(unit->numa >= 0 && scope == 0);
    return fill_mask(words, count, 1ULL << unit->numa);
}

int nvmlDeviceGetP2PStatus(Unit *one, Unit *other, int kind, int *status) {
    TRY(reach(one));
    TRY(reach(other));
    *status = kind != NVLINK || (one->island >= 0 && one->island == other->island) ? OK : P2P_NOT_SUPPORTED;
    return OK;
}

int nvmlEventSetCreate(EventSet **set) { TRY(enter()); *set = calloc(1, sizeof **set); return OK; }

int nvmlDeviceRegisterEvents(Unit *unit, u64 types, EventSet *set) {
    TRY(reach(unit));
    NEED(unit->parent < 0 && types == XID_EVENT);
    set->registered[unit - units] = 1;
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    TRY(enter());
    while (set->seen < event_count) {
        int i = set->seen++;
        *event = (Event){units + events[i].unit, XID_EVENT, events[i].xid, events[i].instance, -1};
        if (set->registered[events[i].unit])
            return OK;
    }
    usleep(milliseconds * 1000);
    return TIMEOUT;
}
