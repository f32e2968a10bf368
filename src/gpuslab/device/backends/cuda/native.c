/* The driver calls that can't wait for Python. native.py fills `card` in and calls these. */

typedef int (*Copy)(void *, void *, size_t, void *);
typedef int (*Read)(void *, void *, size_t, size_t);
typedef int (*Write)(void *, size_t, void *, size_t);

static struct {
  void **context; /* libgpuarray's, which begins with the address of its table of operations */
  void *stream, *event;
  void (*enter)(void *), (*leave)(void *);
  Copy copy;
  int (*record)(void *, void *), (*query)(void *), (*wait)(void *), (*wait_for_all)(void);
  char **edges;    /* the start and the end of each user's array that is page-locked, and then NULL */
  void *is_paused; /* while another thread unlocks them */
} card;

static int is_copying = 0;

static void await_copies(void) {
  if (!is_copying) return;
  is_copying = 0;
  card.enter(card.context);
  if (card.query(card.event)) {
    Py_BEGIN_ALLOW_THREADS
    card.wait(card.event);
    Py_END_ALLOW_THREADS
  }
  card.leave(card.context);
}

/* Copies rows of a user's array into a slot, on Theano's stream. Gives 0 if it can't. */
static int refill(char *slot, unsigned *references, unsigned unused, char *array, size_t row_bytes,
                  size_t start, size_t stop, int is_awaited_later) {
  if (*references != unused || card.is_paused) return 0;
  card.enter(card.context);
  int status = card.copy(slot, array + start * row_bytes, (stop - start) * row_bytes, card.stream);
  if (!status) status = card.record(card.event, card.stream);
  card.leave(card.context);
  is_copying = 1;
  if (!is_awaited_later) await_copies();
  return !status;
}

/* Theano's own copies return early if the host's side is page-locked, though programs count on them having ended.
   So libgpuarray's read and write are made to wait where they touch an array that gpuslab has locked. */
enum { N_OPERATIONS = 21, READ = 9, WRITE = 10 };
static void *plain[N_OPERATIONS], *guarded[N_OPERATIONS];

static int after_copy(int status, char *host) {
  for (char **edge = card.edges; edge && *edge; edge += 2) {
    if (host < edge[0] || edge[1] <= host) continue;
    card.enter(card.context);
    card.wait_for_all();
    card.leave(card.context);
  }
  return status;
}

static int guarded_read(void *host, void *device, size_t offset, size_t size) {
  return after_copy(((Read)plain[READ])(host, device, offset, size), (char *)host);
}

static int guarded_write(void *device, size_t offset, void *host, size_t size) {
  return after_copy(((Write)plain[WRITE])(device, offset, host, size), (char *)host);
}

static void install_guard(void) {
  if (*card.context == guarded) return;
  memcpy(plain, *card.context, sizeof plain);
  memcpy(guarded, plain, sizeof plain);
  guarded[READ] = (void *)guarded_read;
  guarded[WRITE] = (void *)guarded_write;
  *card.context = guarded;
}
