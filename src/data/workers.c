#include "workers.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct fgi_workers {
    fgi_arena arena;
    fgi_image_maker make;
    void *user;
    int64_t batch, depth;
    size_t image_bytes;
    char *ring; /* depth batches; position p lies at p % (depth * batch) */
    pthread_t *threads;
    int thread_count;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t work_waits, work_done;
    int64_t in_use, taken, next, end; /* where the batch in use begins and ends, the next to make, and the last + 1 */
    int64_t *made;                    /* for each batch of the ring */
    int busy;
    bool closing;
    int64_t failed_at; /* the first position that failed, so that the error does not depend on timing */
    fgi_problem problem;
};

static void *image_at(const fgi_workers *self, int64_t position) {
    return self->ring + (size_t)(position % (self->depth * self->batch)) * self->image_bytes;
}

static void *work(void *argument) {
    fgi_workers *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->closing) {
        if (self->next >= self->end || self->next >= self->in_use + self->depth * self->batch) {
            pthread_cond_wait(&self->work_waits, &self->lock);
            continue;
        }
        const int64_t position = self->next++;
        self->busy++;
        pthread_mutex_unlock(&self->lock);
        fgi_problem problem;
        const bool made = self->make(self->user, position, image_at(self, position), &problem);
        pthread_mutex_lock(&self->lock);
        if (!made && position < self->failed_at) {
            self->failed_at = position;
            self->problem = problem;
        }
        self->busy--;
        if (++self->made[position / self->batch % self->depth] == self->batch || self->next >= self->end)
            pthread_cond_signal(&self->work_done);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

int64_t fgi_workers_ring_images(int threads, int64_t batch) {
    return (3 + threads / batch) * batch;
}

fgi_workers *fgi_workers_new(fg_context *fg, int threads, int64_t batch, size_t image_bytes, void *ring,
                             fgi_image_maker make, void *user) {
    fgi_workers *self = fgi_calloc(fg, 1, sizeof *self);
    if (!self)
        return NULL;
    *self = (fgi_workers){.arena.fg = fg, .make = make, .user = user, .batch = batch, .image_bytes = image_bytes};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->work_waits, NULL);
    pthread_cond_init(&self->work_done, NULL);
    self->depth = fgi_workers_ring_images(threads, batch) / batch;
    self->ring = ring;
    self->made = fgi_arena_alloc(&self->arena, (size_t)self->depth, sizeof *self->made);
    self->threads = fgi_arena_alloc(&self->arena, (size_t)threads, sizeof *self->threads);
    while (self->thread_count < threads && !fg_error(fg)) {
        const int error = pthread_create(&self->threads[self->thread_count], NULL, work, self);
        if (error)
            fg_fail(fg, FG_NO_MEMORY, "loader: cannot start %d worker threads: %s", threads, strerror(error));
        else
            self->thread_count++;
    }
    return self;
}

void fgi_workers_free(fgi_workers *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->closing = true;
    pthread_cond_broadcast(&self->work_waits);
    pthread_mutex_unlock(&self->lock);
    for (int i = 0; i < self->thread_count; i++)
        pthread_join(self->threads[i], NULL);
    pthread_cond_destroy(&self->work_done);
    pthread_cond_destroy(&self->work_waits);
    pthread_mutex_destroy(&self->lock);
    fgi_arena_free(&self->arena);
    free(self);
}

void fgi_workers_pause(fgi_workers *self) {
    pthread_mutex_lock(&self->lock);
    self->end = 0;
    while (self->busy > 0)
        pthread_cond_wait(&self->work_done, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

void fgi_workers_start(fgi_workers *self, int64_t first, int64_t end) {
    pthread_mutex_lock(&self->lock);
    self->in_use = self->taken = self->next = first;
    self->end = end;
    self->failed_at = INT64_MAX;
    memset(self->made, 0, (size_t)self->depth * sizeof *self->made);
    pthread_cond_broadcast(&self->work_waits);
    pthread_mutex_unlock(&self->lock);
}

void *fgi_workers_take(fgi_workers *self) {
    pthread_mutex_lock(&self->lock);
    const int64_t first = self->in_use = self->taken;
    const int64_t count = self->end - first < self->batch ? self->end - first : self->batch;
    int64_t *made = &self->made[first / self->batch % self->depth];
    pthread_cond_broadcast(&self->work_waits);
    while (*made < count)
        pthread_cond_wait(&self->work_done, &self->lock);
    *made = 0;
    self->taken += count;
    const bool failed = self->failed_at < self->taken;
    const fgi_problem problem = self->problem;
    pthread_mutex_unlock(&self->lock);
    if (failed)
        fgi_report_problem(self->arena.fg, &problem);
    return failed ? NULL : image_at(self, first);
}
