/* libnvidia-ml.so.1 for tests, with the signatures, structures and return codes of NVIDIA's nvml.h.
   Linked as libcuda.so.1 and libnvrtc.so too, it lists CUDA's devices and tells the versions.

   FAKE_NVML names a file that is read at each nvmlInit and cuInit, with a line for each card in the order of the bus:
   total and free MiB, compute mode, degrees Celsius, and the pid of a process that holds the used memory, or 0.
   These words may follow:
     speed=N       CUDA numbers the highest first
     cc=86         the compute capability
     processes=N   so many hold the memory, with pids from the given one on
     mps           that process is the MPS server
     denied        a cgroup forbids the card
     mig           the line is a MIG instance of the last whole card; its GPU instance id is the line's number
   A total of 0 makes the memory unknown. Line k, from 0, has the UUID GPU-0000000k-... or MIG-0000000k-...
   FAKE_DRIVER and FAKE_NVRTC are CUDA versions such as 12.4. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
enum { CUDA_NO_DEVICE = 100, MOST = 16 };

typedef struct {
  unsigned long long total, free;
  int mode;
  unsigned celsius, pid, speed, cc, processes, is_denied, is_mps, is_instance, n_instances;
} Card;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long usedGpuMemory; unsigned gpuInstanceId, computeInstanceId; } Process;

static Card lines[MOST], *cards[MOST], *devices[MOST];
static unsigned n_lines, count, n_devices;

static unsigned option(const char *line, const char *name, unsigned otherwise) {
  const char *at = strstr(line, name);
  return at ? atoi(at + strlen(name)) : otherwise;
}

int nvmlInitWithFlags(unsigned flags) {
  FILE *file = fopen(getenv("FAKE_NVML"), "r");
  if (!file) return DRIVER_NOT_LOADED;
  char line[200];
  for (n_lines = count = 0; n_lines < MOST && fgets(line, sizeof line, file); n_lines++) {
    Card *c = lines + n_lines;
    if (sscanf(line, "%llu %llu %d %u %u", &c->total, &c->free, &c->mode, &c->celsius, &c->pid) != 5) break;
    c->speed = option(line, "speed=", 0), c->cc = option(line, "cc=", 0);
    c->processes = option(line, "processes=", c->pid != 0);
    c->is_mps = !!strstr(line, "mps");
    c->is_denied = !!strstr(line, "denied"), c->is_instance = !!strstr(line, "mig"), c->n_instances = 0;
    if (c->is_instance) cards[count - 1]->n_instances++;
    else cards[count++] = c;
  }
  fclose(file);
  return SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return SUCCESS; }
int nvmlDeviceGetComputeMode(Card *card, int *mode) { *mode = card->mode; return SUCCESS; }
int nvmlDeviceGetName(Card *card, char *name, unsigned length) { snprintf(name, length, "Test Card"); return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
  if (index >= count) return INVALID_ARGUMENT;
  *card = cards[index];
  return (*card)->is_denied ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, Card **card) {
  unsigned bus = count;
  sscanf(bus_id, "%*x:%x:", &bus);
  return nvmlDeviceGetHandleByIndex_v2(bus, card);
}

int nvmlDeviceGetUUID(Card *card, char *uuid, unsigned length) {
  snprintf(uuid, length, "%s-%08x-0000-0000-0000-000000000000", card->is_instance ? "MIG" : "GPU", (int)(card - lines));
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
  *memory = (Memory){card->total << 20, card->free << 20, (card->total - card->free) << 20};
  return card->n_instances ? NO_PERMISSION : card->total ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetTemperature(Card *card, int sensor, unsigned *celsius) {
  *celsius = card->celsius;
  return card->celsius ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetTemperatureThreshold(Card *card, int threshold, unsigned *celsius) { *celsius = 90; return SUCCESS; }

int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) {
  *major = card->cc / 10, *minor = card->cc % 10;
  return card->cc ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *n, Process *processes) {
  if (card->n_instances) return NO_PERMISSION;
  unsigned room = *n;
  *n = card->processes;
  if (room < *n) return INSUFFICIENT_SIZE;
  for (unsigned k = 0; k < *n; k++)
    processes[k] = (Process){card->pid + k, ((card->total - card->free) << 20) / *n, 0xFFFFFFFF, 0xFFFFFFFF};
  return SUCCESS;
}

int nvmlSystemGetProcessName(unsigned pid, char *name, unsigned length) {
  for (unsigned k = 0; k < n_lines; k++)
    if (lines[k].is_mps && lines[k].pid == pid) return snprintf(name, length, "/usr/bin/nvidia-cuda-mps-server") < 0;
  return NOT_FOUND;
}

int nvmlDeviceGetMigMode(Card *card, unsigned *current, unsigned *pending) {
  *current = *pending = 1;
  return card->n_instances ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *n) { *n = card->n_instances ? 7 : 0; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(Card *card, unsigned *id) { *id = card - lines; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(Card *card, unsigned *id) { *id = 0; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **instance) {
  if (index >= card->n_instances) return NOT_FOUND;
  *instance = card + 1 + index;
  return SUCCESS;
}

/* CUDA. Of CUDA_VISIBLE_DEVICES it knows numbers and UUIDs. It shows one MIG instance at most, as older drivers do. */

int cuInit(unsigned flags) {
  if (nvmlInitWithFlags(0)) return CUDA_NO_DEVICE;
  const char *order = getenv("CUDA_DEVICE_ORDER"), *setting = getenv("CUDA_VISIBLE_DEVICES");
  int is_by_bus = order && !strcmp(order, "PCI_BUS_ID");
  Card *sorted[MOST];
  unsigned n = 0, k, at;
  for (k = 0; k < count; k++) {
    if (cards[k]->is_denied) continue;
    for (at = n++; !is_by_bus && at && sorted[at - 1]->speed < cards[k]->speed; at--) sorted[at] = sorted[at - 1];
    sorted[at] = cards[k];
  }
  n_devices = setting ? 0 : n;
  memcpy(devices, sorted, n * sizeof *sorted);
  for (char *entry = setting ? strtok(strdup(setting), ",") : NULL; entry; entry = strtok(NULL, ",")) {
    if (sscanf(entry, "%*[GPUMI]-%8x", &k) == 1 && k < n_lines) devices[n_devices++] = lines + k;
    else if (sscanf(entry, "%u", &k) == 1 && k < n) devices[n_devices++] = sorted[k];
    else break;
  }
  for (k = 0; k < n_devices; k++)
    if (devices[k]->is_instance || devices[k]->n_instances)
      devices[0] = devices[k] + !devices[k]->is_instance, n_devices = 1;
  return n_devices ? SUCCESS : CUDA_NO_DEVICE;
}

int cuDeviceGetCount(int *n) { *n = n_devices; return SUCCESS; }
int cuDeviceGet(int *device, int number) { *device = number; return SUCCESS; }

int cuDeviceGetUuid_v2(char *uuid, int device) {
  memset(uuid, 0, 16);
  uuid[3] = devices[device] - lines;
  return SUCCESS;
}

static int version(const char *variable, int *major, int *minor) {
  return sscanf(getenv(variable) ? getenv(variable) : "12.4", "%d.%d", major, minor) != 2;
}

int nvrtcVersion(int *major, int *minor) { return version("FAKE_NVRTC", major, minor); }

int cuDriverGetVersion(int *out) {
  int major = 0, minor = 0, status = version("FAKE_DRIVER", &major, &minor);
  *out = 1000 * major + 10 * minor;
  return status;
}
