# For each alert, "bad" must fire it and "good" must not.
rule_files: [alerts.yaml]

tests:
  - name: Down
    interval: 1m
    input_series:
      - { series: 'up{job="crawlgate", instance="bad"}', values: 0x40 }
      - { series: 'up{job="crawlgate", instance="good"}', values: 1x40 }
    alert_rule_test:
      - { alertname: CrawlgateDown, eval_time: 1m, exp_alerts: [] }
      - alertname: CrawlgateDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: critical }
            exp_annotations:
              summary: "bad cannot be scraped"
              description: "The gate is down, or admin.token or admin.hosts turns Prometheus away."

  - name: Missing
    interval: 1m
    input_series:
      - { series: 'up{job="crawlgate", instance="good"}', values: 1x10 }
    alert_rule_test:
      - { alertname: CrawlgateMissing, eval_time: 10m, exp_alerts: [] }
      - alertname: CrawlgateMissing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, severity: critical }
            exp_annotations:
              summary: "Prometheus knows of no gate"
              description: "No target has the job name crawlgate, so no other alert can fire."

  - name: NotReady
    interval: 1m
    input_series:
      - { series: 'crawlgate_ready{job="crawlgate", instance="bad"}', values: 0x40 }
      - { series: 'crawlgate_ready{job="crawlgate", instance="good"}', values: 1x40 }
    alert_rule_test:
      - { alertname: CrawlgateNotReady, eval_time: 4m, exp_alerts: [] }
      - alertname: CrawlgateNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: critical }
            exp_annotations:
              summary: "bad cannot take requests"
              description: "Its /readyz says why."

  - name: JournalUnwritable
    interval: 1m
    input_series:
      - { series: 'crawlgate_journal_writable{job="crawlgate", instance="bad"}', values: 0x40 }
      - { series: 'crawlgate_journal_writable{job="crawlgate", instance="good"}', values: 1x40 }
    alert_rule_test:
      - { alertname: CrawlgateJournalUnwritable, eval_time: 0m, exp_alerts: [] }
      - alertname: CrawlgateJournalUnwritable
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: critical }
            exp_annotations:
              summary: "bad cannot write its journal"
              description: "Look at the disk. Once the backlog is full, requests are refused."

  - name: RecordsLost
    interval: 1m
    input_series:
      - { series: 'crawlgate_journal_unrecorded_total{job="crawlgate", instance="bad"}', values: 0+1x40 }
      - { series: 'crawlgate_journal_unrecorded_total{job="crawlgate", instance="good"}', values: 7x40 }
    alert_rule_test:
      - alertname: CrawlgateRecordsLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: warning }
            exp_annotations:
              summary: "bad left refusals out of its journal"
              description: "Its backlog overflowed, so reports for this time are incomplete."

  - name: SettingsRejected
    interval: 1m
    input_series:
      - { series: 'crawlgate_settings_loaded{job="crawlgate", instance="bad"}', values: 0x40 }
      - { series: 'crawlgate_settings_loaded{job="crawlgate", instance="good"}', values: 1x40 }
    alert_rule_test:
      - { alertname: CrawlgateSettingsRejected, eval_time: 4m, exp_alerts: [] }
      - alertname: CrawlgateSettingsRejected
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: warning }
            exp_annotations:
              summary: "bad runs on old settings"
              description: "A restart would fail. `crawlgate config --check` shows the mistake."

  - name: ClusterDown
    interval: 1m
    input_series:
      - { series: 'crawlgate_cluster_up{job="crawlgate", instance="bad"}', values: 0x40 }
      - { series: 'crawlgate_cluster_up{job="crawlgate", instance="good"}', values: 1x40 }
    alert_rule_test:
      - { alertname: CrawlgateClusterDown, eval_time: 0m, exp_alerts: [] }
      - alertname: CrawlgateClusterDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: critical }
            exp_annotations:
              summary: "bad cannot reach Redis"
              description: "Look at the server, and at cluster.url."

  - name: CaMismatch
    interval: 1m
    input_series:
      - { series: 'crawlgate_cluster_ca_mismatch{job="crawlgate", instance="bad"}', values: 1x40 }
      - { series: 'crawlgate_cluster_ca_mismatch{job="crawlgate", instance="good"}', values: 0x40 }
    alert_rule_test:
      - { alertname: CrawlgateCaMismatch, eval_time: 4m, exp_alerts: [] }
      - alertname: CrawlgateCaMismatch
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: warning }
            exp_annotations:
              summary: "bad has another CA than its fleet"
              description: "Clients will fail on https at some gates. Give all the same tls.ca_cert and tls.ca_key."

  - name: Overloaded
    interval: 1m
    input_series:
      - { series: 'crawlgate_requests_total{job="crawlgate", instance="bad", reason="overloaded"}', values: 0+5x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", instance="good", reason="overloaded"}', values: 5x40 }
    alert_rule_test:
      - { alertname: CrawlgateOverloaded, eval_time: 9m, exp_alerts: [] }
      - alertname: CrawlgateOverloaded
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: warning }
            exp_annotations:
              summary: "bad is turning requests away"
              description: "Lower the crawlers' concurrency, or add a gate."

  - name: SitesFailing
    interval: 1m
    input_series:
      - { series: 'crawlgate_requests_total{job="crawlgate", instance="bad", reason="upstream_failed"}', values: 0+30x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", instance="good", reason="upstream_failed"}', values: 0+6x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", instance="bad", reason="none"}', values: 0+30x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", instance="good", reason="none"}', values: 0+54x40 }
    alert_rule_test:
      - { alertname: CrawlgateSitesFailing, eval_time: 14m, exp_alerts: [] }
      - alertname: CrawlgateSitesFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, severity: warning }
            exp_annotations:
              summary: "Over a quarter of requests at bad cannot reach their site"
              description: "Look at the gate's DNS, network and upstream proxies."

  - name: CrawlerRefused
    interval: 1m
    input_series:
      - { series: 'crawlgate_requests_total{job="crawlgate", crawler="bad", decision="deny"}', values: 0+54x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", crawler="good", decision="deny"}', values: 0+6x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", crawler="bad", decision="allow"}', values: 0+6x40 }
      - { series: 'crawlgate_requests_total{job="crawlgate", crawler="good", decision="allow"}', values: 0+54x40 }
    alert_rule_test:
      - { alertname: CrawlgateCrawlerRefused, eval_time: 14m, exp_alerts: [] }
      - alertname: CrawlgateCrawlerRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, crawler: bad, severity: warning }
            exp_annotations:
              summary: "Most requests of the crawler bad are against policy"
              description: "`crawlgate log --denied` lists them."

  - name: SiteBlocking
    interval: 1m
    input_series:
      - { series: 'crawlgate_pauses_total{job="crawlgate", instance="bad", cause="challenge"}', values: 0x20 1x20 }
      - { series: 'crawlgate_pauses_total{job="crawlgate", instance="good", cause="challenge"}', values: 3x40 }
      - { series: 'crawlgate_pauses_total{job="crawlgate", instance="good", cause="rate_limit"}', values: 0+1x40 }
    alert_rule_test:
      - { alertname: CrawlgateSiteBlocking, eval_time: 19m, exp_alerts: [] }
      - alertname: CrawlgateSiteBlocking
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: crawlgate, instance: bad, cause: challenge, severity: warning }
            exp_annotations:
              summary: "A site has refused the crawl at bad: challenge"
              description: "`crawlgate report --since 1h` names the site, the URL and the crawler."
