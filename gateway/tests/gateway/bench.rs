//! CPU time per event, compared with the fastest official SDK that stores its events. `tests/bench` runs it.

use testkit::model::Reply;

use crate::{harness::*, interop::start_python_agent};

/// The CPU time of all threads of process `pid`, excluding its children.
fn read_cpu_micros(pid: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1000.0).sum()
}

fn format_word(index: usize) -> String {
    format!("word {index} ")
}

/// The median of five tasks, after one warm-up task. Each must both stream and store `event_count` events.
async fn measure_micros_per_event(pid: u32, client: &Client, event_count: usize) -> f64 {
    let (expected_text, mut samples) = ((0..event_count).map(format_word).collect::<String>(), Vec::new());
    for _ in 0..6 {
        let start_cpu_micros = read_cpu_micros(pid);
        let stream = client.send_streaming(build_message(&event_count.to_string())).await.read_to_end().await;
        samples.push((read_cpu_micros(pid) - start_cpu_micros) / event_count as f64);
        let stored_task = client.get_task(&stream.task).await;
        let stored_text: String = stored_task["artifacts"][0]["parts"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect();
        assert!(stream.get_last_state() == "COMPLETED" && stream.text == expected_text && stored_text == expected_text);
    }
    samples[1..].sort_by(f64::total_cmp);
    samples[3]
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn cpu_per_event() {
    let (agent, url) = start_python_agent("HTTP+JSON").await;
    let client = Client { base_url: format!("{url}/a2a"), token: "unused".into(), binding: ProtocolBinding::Rest };
    let peer_micros = measure_micros_per_event(agent.id().unwrap(), &client, 1_000).await;
    println!("Python SDK,   1000 events: {peer_micros:7.2} us an event");

    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let client = deployment.create_client(&gateway, "ann", "runs:submit").await;
    for event_count in [1_000, 10_000, 100_000] {
        deployment.model.push(vec![Reply::from_generator(event_count, format_word); 6]);
        let gateway_micros = measure_micros_per_event(gateway.get_pid(), &client, event_count).await;
        println!(
            "gateway,    {event_count:6} events: {gateway_micros:7.2} us an event, {:.0} times less",
            peer_micros / gateway_micros
        );
    }
}
