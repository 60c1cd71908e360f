//! Computes how many standby pods a pool should have, with no I/O.

use tokio::time::Instant;

use crate::pool::kubernetes::spec::PoolSpec;

/// Scales up at once, and scales down only after it has itself observed a surplus for `scale_down_delay`. Two managers
/// that started at different times therefore never undo each other's changes.
#[derive(Default)]
pub(super) struct Scaler {
    /// When the pool became larger than needed, and the peak demand since then.
    surplus_period: Option<(Instant, u32)>,
}

impl Scaler {
    pub fn compute_replicas(&mut self, pool: &PoolSpec, current_replicas: u32, waiting_count: usize) -> u32 {
        let demand = pool.min_warm.saturating_add(u32::try_from(waiting_count).unwrap_or(u32::MAX)).min(pool.max_warm);
        let current_replicas = current_replicas.min(pool.max_warm);
        let (surplus_since, peak_demand) = self.surplus_period.take().unwrap_or((Instant::now(), 0));
        let peak_demand = peak_demand.max(demand);
        if demand >= current_replicas {
            return demand;
        }
        if surplus_since.elapsed() >= pool.scale_down_delay {
            return peak_demand.min(current_replicas);
        }
        self.surplus_period = Some((surplus_since, peak_demand));
        current_replicas
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_scales_up_with_waiting_claims_within_its_bounds() {
        let pool = PoolSpec::create_example();
        for (current_replicas, waiting_count, expected) in [(1, 0, 2), (2, 3, 5), (2, 500, 10), (50, 0, 10)] {
            assert_eq!(Scaler::default().compute_replicas(&pool, current_replicas, waiting_count), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_pool_scales_down_to_the_recent_peak_and_a_second_manager_agrees() {
        let (mut first_scaler, mut second_scaler, pool) =
            (Scaler::default(), Scaler::default(), PoolSpec::create_example());
        assert_eq!(first_scaler.compute_replicas(&pool, 10, 3), 10);
        tokio::time::advance(pool.scale_down_delay).await;
        assert_eq!(second_scaler.compute_replicas(&pool, 10, 0), 10);
        assert_eq!(first_scaler.compute_replicas(&pool, 10, 0), 5);
        assert_eq!(second_scaler.compute_replicas(&pool, 5, 0), 5);
        tokio::time::advance(pool.scale_down_delay).await;
        assert_eq!(second_scaler.compute_replicas(&pool, 5, 0), 2);
        assert_eq!(first_scaler.compute_replicas(&pool, 2, 0), 2);
    }
}
