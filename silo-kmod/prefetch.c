// SPDX-License-Identifier: GPL-2.0-only
/* Reading the most recently evicted pages back before they are asked for. */
#include "silo.h"

#include <linux/mm.h>

#define SILO_MAX_PREFETCH_RUNS	32
/* May displace clean page cache, but neither swaps nor kills to make room. */
#define SILO_PREFETCH_GFP \
	(GFP_NOIO | __GFP_NORETRY | __GFP_NOMEMALLOC | __GFP_NOWARN | __GFP_HIGHMEM)

static void silo_end_prefetch(struct bio *bio)
{
	struct silo_run_io *io = container_of(bio, struct silo_run_io, bio);
	struct silo *silo = io->silo;
	unsigned long flags;
	u32 i;

	spin_lock_irqsave(&silo->lock, flags);
	if (bio->bi_status) {
		silo_backing_error(silo, bio);
		silo->prefetch_pages = 0;
	}
	for (i = 0; i < io->run.count; i++) {
		u32 index = io->run.first + i;
		struct silo_slot *slot = &silo->slots[index];

		WRITE_ONCE(slot->busy, false);
		if (slot->state != SILO_FETCHING)
			continue;
		if (bio->bi_status) {
			silo_set_state(silo, index, SILO_EVICTED);
			silo_make_oldest(silo, index);
			continue;
		}
		slot->page = io->run.pages[i];
		get_page(slot->page);
		silo_set_state(silo, index, SILO_CLEAN);
		silo->stats.prefetched_pages++;
	}
	spin_unlock_irqrestore(&silo->lock, flags);
	silo_evict_soon(silo);
	silo_finish_run(io, &silo->prefetch_runs);
}

/*
 * Claim the newest evicted slot, and those evicted just before it for as long
 * as they are its neighbours on the device. An evicted slot is never busy.
 */
static void silo_claim_newest(struct silo *silo, struct silo_run *run, unsigned long limit)
{
	spin_lock_irq(&silo->lock);
	limit = min3(limit, silo->prefetch_pages, silo->nr[SILO_EVICTED]);
	limit = min(limit, silo_room(silo));
	for (run->count = 0; run->count < limit; run->count++) {
		u32 index = silo_list(silo, SILO_EVICTED)->older;

		if (run->count && index + 1 != run->first)
			break;
		run->first = index;
		WRITE_ONCE(silo->slots[index].busy, true);
		silo_set_state(silo, index, SILO_FETCHING);
	}
	silo->prefetch_pages -= run->count;
	if (run->count)
		silo->prefetch_runs++;
	spin_unlock_irq(&silo->lock);
}

void silo_prefetch_work(struct work_struct *work)
{
	struct silo *silo = container_of(work, struct silo, prefetch_work);
	struct page *spare[SILO_RUN_PAGES];
	unsigned int nr_spare = 0;
	struct blk_plug plug;
	struct silo_run run;

	blk_start_plug(&plug);
	for (;;) {
		wait_event(silo->io_done, READ_ONCE(silo->prefetch_runs) < SILO_MAX_PREFETCH_RUNS);

		/* Allocate first: swap-out may wait for a slot once it is claimed. */
		while (nr_spare < SILO_RUN_PAGES) {
			spare[nr_spare] = alloc_page(SILO_PREFETCH_GFP);
			if (!spare[nr_spare])
				break;
			nr_spare++;
		}
		silo_claim_newest(silo, &run, nr_spare);
		if (!run.count)
			break;

		nr_spare -= run.count;
		memcpy(run.pages, spare + nr_spare, run.count * sizeof(*spare));
		silo_submit_run(silo, &run, REQ_OP_READ, silo_end_prefetch);
		cond_resched();
	}
	blk_finish_plug(&plug);

	while (nr_spare)
		put_page(spare[--nr_spare]);
}

/* Replaces what is left of an earlier request, so 0 cancels. Does not wait. */
void silo_prefetch(struct silo *silo, unsigned long nr_pages)
{
	spin_lock_irq(&silo->lock);
	silo->prefetch_pages = min(nr_pages, silo->nr[SILO_EVICTED]);
	spin_unlock_irq(&silo->lock);
	if (nr_pages)
		queue_work(system_unbound_wq, &silo->prefetch_work);
}
