//! Lists of processors, written as `taskset -c` takes them.

use std::fmt;

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

use super::Setting;

/// One processor or more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpus(Vec<usize>);

/// A setting names processors on which the process may not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} names CPU {missing}, which is absent, offline or outside this process's cpuset; \
     `lscpu -e` lists the CPUs",
    setting.flag()
)]
pub struct CpuError {
    setting: Setting,
    missing: Cpus,
}

impl Cpus {
    pub(super) fn parse(list: &str) -> Option<Self> {
        let mut set = CpuSet::new();
        for range in list.split(',').map(super::range::<usize>) {
            let range = range.filter(|range| *range.end() < CpuSet::MAX_CPU)?;
            range.for_each(|cpu| set.set(cpu));
        }
        Self::matching(|cpu| set.is_set(cpu))
    }

    /// Where the calling thread may run.
    pub fn current() -> Option<Self> {
        Self::of_thread(0)
    }

    /// Where the thread with this id may run.
    pub fn of_thread(id: i32) -> Option<Self> {
        let set = sched_getaffinity(Pid::from_raw(id)).ok()?;
        Self::matching(|cpu| set.is_set(cpu))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// `None` if that leaves none.
    pub fn without(&self, others: &Self) -> Option<Self> {
        Self::matching(|cpu| self.0.contains(&cpu) && !others.0.contains(&cpu))
    }

    /// Moves the calling thread to these processors, or to those of them that it may use.
    pub fn pin(&self, setting: Setting) -> Result<(), CpuError> {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&cpu| set.set(cpu));
        let granted = sched_setaffinity(None, &set).ok().and(Self::current());
        let missing = granted.map_or(Some(self.clone()), |granted| self.without(&granted));
        missing.map_or(Ok(()), |missing| Err(CpuError { setting, missing }))
    }

    fn matching(wanted: impl Fn(usize) -> bool) -> Option<Self> {
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| wanted(cpu)).collect();
        (!cpus.is_empty()).then_some(Self(cpus))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|cpu, next| cpu + 1 == *next);
        let runs = runs.map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        formatter.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_and_written_as_taskset_does() {
        let cpus = Cpus::parse("7,0,2-4,3").unwrap();
        assert_eq!(cpus.to_string(), "0,2-4,7");
        let rest = cpus.without(&Cpus::parse("3,7").unwrap());
        assert_eq!(rest.unwrap().to_string(), "0,2,4");
        assert_eq!(cpus.without(&cpus), None);
    }

    #[test]
    fn a_bad_list_is_refused() {
        for list in ["", "1,", "3-2", "1-", "a", "1 2", "0-99999999999"] {
            assert_eq!(Cpus::parse(list), None, "{list:?}");
        }
    }
}
