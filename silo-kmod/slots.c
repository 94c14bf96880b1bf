// SPDX-License-Identifier: GPL-2.0-only
/*
 * The slot table. Every slot in use is on the list of its state, in the order
 * in which it was last touched. Links are indices, at half a list_head's size.
 */
#include "silo.h"

#include <linux/mm.h>
#include <linux/timekeeping.h>
#include <linux/vmalloc.h>

int silo_alloc_slots(struct silo *silo)
{
	u32 end = silo->nr_slots + SILO_NR_STATES;
	u32 head;

	/* Failing to load is better than having a process killed to make room. */
	silo->slots = __vmalloc(array_size(end, sizeof(*silo->slots)),
				GFP_KERNEL | __GFP_ZERO | __GFP_RETRY_MAYFAIL | __GFP_NOWARN);
	if (!silo->slots) {
		pr_err("no memory for a table of %u pages: free some, or name a smaller device\n",
		       silo->nr_slots);
		return -ENOMEM;
	}

	for (head = silo->nr_slots; head < end; head++) {
		silo->slots[head].older = head;
		silo->slots[head].newer = head;
	}
	silo->nr[SILO_UNUSED] = silo->nr_slots;
	return 0;
}

void silo_free_slots(struct silo *silo)
{
	u32 index;

	for (index = 0; index < silo->nr_slots; index++) {
		if (silo->slots[index].page)
			put_page(silo->slots[index].page);
		cond_resched();
	}
	vfree(silo->slots);
}

static void silo_unlink(struct silo *silo, struct silo_slot *slot)
{
	silo->slots[slot->older].newer = slot->newer;
	silo->slots[slot->newer].older = slot->older;
}

static void silo_link_after(struct silo *silo, u32 index, u32 older)
{
	struct silo_slot *slot = &silo->slots[index];

	slot->older = older;
	slot->newer = silo->slots[older].newer;
	silo->slots[slot->newer].older = index;
	silo->slots[older].newer = index;
}

/* Make the slot the newest in @state, which may be the state that it is in. */
void silo_set_state(struct silo *silo, u32 index, enum silo_state state)
{
	struct silo_slot *slot = &silo->slots[index];

	lockdep_assert_held(&silo->lock);

	if (slot->state != SILO_UNUSED)
		silo_unlink(silo, slot);
	if (state != SILO_UNUSED)
		silo_link_after(silo, index, silo_list(silo, state)->older);
	silo->nr[slot->state]--;
	silo->nr[state]++;
	slot->touched_seconds = ktime_get_seconds();
	WRITE_ONCE(slot->state, state);
}

/* Let go of the slot's page, if it has one, and enter @state. */
void silo_drop(struct silo *silo, u32 index, enum silo_state state)
{
	struct silo_slot *slot = &silo->slots[index];

	if (slot->page) {
		put_page(slot->page);
		slot->page = NULL;
	}
	silo_set_state(silo, index, state);
}

void silo_make_oldest(struct silo *silo, u32 index)
{
	struct silo_slot *slot = &silo->slots[index];

	lockdep_assert_held(&silo->lock);

	silo_unlink(silo, slot);
	silo_link_after(silo, index, silo->nr_slots + slot->state);
}

/* The slot's data is no longer wanted. Never sleeps. */
void silo_forget(struct silo *silo, u32 index)
{
	unsigned long flags;

	spin_lock_irqsave(&silo->lock, flags);
	silo_drop(silo, index, SILO_UNUSED);
	spin_unlock_irqrestore(&silo->lock, flags);
}

void silo_backing_error(struct silo *silo, struct bio *bio)
{
	lockdep_assert_held(&silo->lock);

	silo->stats.backing_errors++;
	pr_warn_ratelimited("cannot %s %pg: error %d\n",
			    op_is_write(bio_op(bio)) ? "write to" : "read from",
			    silo->backing, blk_status_to_errno(bio->bi_status));
}
